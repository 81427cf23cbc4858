"""What a compiled kernel's assembly tells. These are properties of the machine code, not speeds."""

import inspect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...ops.backends.triton.cards import AMD_TARGETS, card_for
from ...ops.formats import KINDS, Weight

# The compiler indents each by a tab. Later lines of inline assembly stand as they were written.
INSTRUCTION = re.compile(r"\t[a-z]+_\w+|\s*[sv]_\w+ ")
LOAD = re.compile(r"(?:global|buffer)_load_(?:lds_|d16_hi_|d16_)?([a-z0-9]+)")
LOAD_BITS = {
    **{f"b{bits}": bits for bits in (16, 32, 64, 96, 128)},
    **{f"dwordx{words}": 32 * words for words in (2, 3, 4)},
    **dict.fromkeys(("ushort", "sshort", "short", "u16", "i16"), 16),
    "dword": 32,
}
MATRIX = re.compile(r"v_(?:mfma|wmma)\w+")
# Write-backs and invalidations of a cache that other workgroups share.
FENCE = re.compile(r"buffer_(wbl2|invl2|wbinvl1|gl1_inv|inv\s+(sc0 )?sc1)|global_(wb|inv)\s.*SCOPE_(DEV|SYS)")
CLOCK = re.compile(r"s_memrealtime|s_sendmsg_rtn_b64 .*REALTIME")
AWAITS_CLOCK = re.compile(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_kmcnt (0x)?0")
POLL = re.compile(r"(global|flat|buffer)_load_\w+ .*(glc|sc0 sc1|SCOPE_SYS)")  # past the caches

IsWeightLoad = Callable[[Path, int], bool]  # by the file and line that a load comes from


@dataclass(frozen=True)
class KernelStatistics:
    """None where the code does not tell, as NVIDIA's PTX does not, or where the kernel reads no weights."""

    shared_bytes: int
    registers: int | None = None
    spills: int | None = None
    occupancy: int | None = None
    instructions: int | None = None
    matrix_instruction: str = ""
    weight_load_bits: int | None = None
    # Of the loop that streams the weights, for one step.
    loop_vector_instructions: int | None = None
    loop_loads: int | None = None
    loop_matrix_instructions: int | None = None
    issue_share: float | None = None  # its vector instructions, over what its bytes leave time for
    instructions_before_weights: int | None = None
    fences: int | None = None
    programs: int | None = None
    read_ratio_even: float | None = None  # weight bytes read over bytes needed
    read_ratio_skewed: float | None = None


class Instruction(NamedTuple):
    text: str
    loop: str  # the header of its innermost loop, if it is in one
    weight_bits: int  # if it loads weights


def issue_share(lane_operations: float, weight_bytes: float, arch: str) -> float:
    """Return the share of the time that those bytes take to arrive which the vector units need for them."""
    return lane_operations / weight_bytes / lane_budget(arch)


def lane_budget(arch: str) -> float:
    """Vector lane-operations that the card can issue while one byte arrives. A unit issues 64 a clock."""
    card = card_for(arch)
    return card.compute_units * 64 * card.ghz / (card.terabytes_per_second * 1000)


def in_a_format(path: Path, line: int) -> bool:
    return Path(inspect.getfile(Weight)).parent.name in path.parts[-3:-1] or any(
        path.name == Path(inspect.getfile(kind)).name != "__init__.py" for kind in KINDS.values()
    )


def read_instructions(assembly: str, is_weight_load: IsWeightLoad) -> list[Instruction]:
    """Line tables tell whose a load is, and the compiler's comments tell the loops."""
    files = {
        n: Path(*re.findall(r'"([^"]*)"', rest)) for n, rest in re.findall(r"\.file\s+(\d+) (.*)", assembly)
    }
    found, block, loop, source = [], "", "", (Path(), 0)
    for line in assembly.splitlines():
        if label := re.match(r"\.L(BB\w+):|; %bb", line):
            block, loop = label[1], ""
        if header := re.search(r"in Loop: Header=(\w+)|This (?:Inner )?Loop Header", line):
            loop = header[1] or block
        elif location := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            source = files[location[1]], int(location[2])
        elif INSTRUCTION.match(line):
            load = LOAD.match(line.strip())
            bits = LOAD_BITS.get(load[1], 8) if load and is_weight_load(*source) else 0
            found.append(Instruction(line.strip(), loop, bits))
    return found


def wait_violations(assembly: str) -> list[str]:
    """A wait must read the clock and the host's memory in one loop, or it would hang or see no answer."""
    instructions = read_instructions(assembly, lambda *_: False)
    for read, following in itertools.pairwise(instructions):
        if CLOCK.match(read.text) and not AWAITS_CLOCK.match(following.text):
            return ["the clock's register is used before its value has arrived"]
    loops = {each.loop for each in instructions if each.loop and CLOCK.match(each.text)}
    if not loops:
        return ["the wait's bound is outside its loop"]
    polled = any(each.loop in loops and POLL.match(each.text) for each in instructions)
    return [] if polled else ["the wait's load is outside its loop"]


def weight_loop(instructions: list[Instruction]) -> list[Instruction]:
    """The loop that loads the most weights. With none, the code is one step, or several unrolled."""
    loops = defaultdict(list)
    for each in instructions:
        loops[each.loop].append(each)
    streaming = [body for header, body in loops.items() if header and any(each.weight_bits for each in body)]
    return max(streaming, key=lambda body: sum(each.weight_bits for each in body), default=instructions)


class LoopStep(NamedTuple):
    """A GEMM's loop, for one program."""

    weight_bytes: float  # of one step
    steps: int


def step_costs(instructions: list[Instruction], steps: int) -> tuple[float, ...]:
    """Vector instructions, loads and matrix instructions, for one turn of the loop."""
    body = weight_loop(instructions)
    matrix = sum(bool(MATRIX.match(each.text)) for each in body)
    vector = sum(each.text.startswith("v_") for each in body) - matrix
    loads = sum(bool(LOAD.match(each.text)) for each in body)
    return tuple(count / (steps if body is instructions else 1) for count in (vector, loads, matrix))


def statistics(
    kernel: Any, step: LoopStep | None = None, is_weight_load: IsWeightLoad = in_a_format
) -> KernelStatistics:
    if "amdgcn" not in kernel.asm:
        matrix = re.search(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"])
        return KernelStatistics(kernel.metadata.shared, matrix_instruction=matrix[0] if matrix else "")
    assembly, target = kernel.asm["amdgcn"], kernel.metadata.target
    instructions = read_instructions(assembly, is_weight_load)

    def number(label: str) -> int:
        return int(re.findall(rf"{label}:\s+(\d+)", assembly)[0])

    matrices = Counter(MATRIX.findall(assembly))
    carried = Counter(bits for each in instructions for bits in [each.weight_bits] * each.weight_bits)
    vector, loads, multiplies = step_costs(instructions, step.steps if step else 1)
    share = None
    if step and target.arch in AMD_TARGETS:
        lanes = kernel.metadata.num_warps * target.warp_size
        share = round(issue_share(vector * lanes, step.weight_bytes, target.arch), 3)
    return KernelStatistics(
        shared_bytes=kernel.metadata.shared,
        registers=number(r"\.vgpr_count"),
        spills=max(number(r"\.vgpr_spill_count"), -(-number("; ScratchSize") // 4)),
        occupancy=number("; Occupancy"),
        instructions=len(instructions),
        matrix_instruction=max(matrices, key=matrices.__getitem__, default=""),
        # Of the loads that bring in most of the weights' bytes.
        weight_load_bits=max(carried, key=carried.__getitem__, default=0),
        loop_vector_instructions=step and round(vector),
        loop_loads=step and round(loads),
        loop_matrix_instructions=step and round(multiplies),
        issue_share=share,
        instructions_before_weights=next(
            (at for at, each in enumerate(instructions) if each.weight_bits), None
        ),
        fences=sum(bool(FENCE.match(each.text)) for each in instructions),
    )
