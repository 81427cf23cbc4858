"""This draws each request's next token, in place of vLLM's kernel."""

import torch


def gumbel_sample(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    **_: object,
) -> torch.Tensor:
    """Draw a token from each row of logits, which are already divided by their temperature.

    The names are vLLM's. `expanded_idx_mapping` has each row's request, and `pos` its position.
    `temperature` and `seed` have a value for each request. A temperature of 0 takes the likeliest token.
    """
    scores = logits.to(torch.float32, copy=True)
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        if temperature[request]:
            stream = torch.Generator().manual_seed(hash((int(seed[request]), int(pos[row]))))
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=stream).log_()
    return torch.from_numpy(scores.numpy().argmax(1))  # torch's argmax is ten times slower
