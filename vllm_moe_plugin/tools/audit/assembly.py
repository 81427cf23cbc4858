"""Read statistics from a compiled kernel's assembly. They are properties of the machine code, not speeds."""

import inspect
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...ops.backends.triton.cards import AMD_TARGETS, card_for
from ...ops.formats import KINDS, Weight

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

# The compiler indents each by a tab. Later lines of inline assembly stand as they were written.
INSTRUCTION = re.compile(r"\t[a-z]+_\w+|\s*[sv]_\w+ ")
BLOCK_LABEL = re.compile(r"\.L(BB\w+):|; %bb")
LOOP_COMMENT = re.compile(r"in Loop: Header=(\w+)|This (?:Inner )?Loop Header")
LOCATION = re.compile(r"\s*\.loc\s+(\d+) (\d+)")  # a file's number, and a line in it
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
    """These figures describe one compiled kernel.

    A figure is None where the code does not tell, as NVIDIA's PTX does not, or where the kernel reads no
    weights.
    """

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
    """This is one line of machine code, with what the lines around it tell of it."""

    text: str
    loop: str  # the header of its innermost loop, if it is in one
    weight_bits: int  # if it loads weights


def issue_share(lane_operations: float, weight_bytes: float, arch: str) -> float:
    """Return the share of the time that those bytes take to arrive which the vector units need for them."""
    return lane_operations / weight_bytes / lane_budget(arch)


def lane_budget(arch: str) -> float:
    """Return the vector lane-operations that the card can issue while one byte arrives.

    A compute unit issues 64 a clock.
    """
    card = card_for(arch)
    return card.compute_units * 64 * card.ghz / (card.terabytes_per_second * 1000)


def in_a_format(path: Path, line: int) -> bool:
    """Say whether a source file belongs to a weight format, built in or registered from elsewhere."""
    formats_folder = Path(inspect.getfile(Weight)).parent.name
    if formats_folder in path.parts[-3:-1]:
        return True
    if path.name == "__init__.py":  # every package has one, so the name tells nothing
        return False
    return any(path.name == Path(inspect.getfile(kind)).name for kind in KINDS.values())


def _source_files(assembly: str) -> dict[str, Path]:
    """Return the source files that the line table names, by their numbers."""
    files = {}
    for number, rest in re.findall(r"\.file\s+(\d+) (.*)", assembly):
        parts = re.findall(r'"([^"]*)"', rest)
        files[number] = Path(*parts)
    return files


def read_instructions(assembly: str, is_weight_load: IsWeightLoad) -> list[Instruction]:
    """Parse AMD assembly into its instructions.

    The line table tells which source line a load comes from, and the compiler's comments tell the loops.
    """
    files = _source_files(assembly)
    instructions = []
    block = ""
    loop = ""
    source_file = Path()
    source_line = 0
    for line in assembly.splitlines():
        label = BLOCK_LABEL.match(line)
        if label:
            block = label[1]
            loop = ""
        header = LOOP_COMMENT.search(line)
        location = LOCATION.match(line)
        if header:
            loop = header[1] or block
        elif location:
            source_file = files[location[1]]
            source_line = int(location[2])
        elif INSTRUCTION.match(line):
            text = line.strip()
            load = LOAD.match(text)
            bits = 0
            if load and is_weight_load(source_file, source_line):
                bits = LOAD_BITS.get(load[1], 8)
            instructions.append(Instruction(text, loop, bits))
    return instructions


def wait_violations(assembly: str) -> list[str]:
    """List what is wrong with a kernel's wait for the host.

    A wait must read the clock and the host's memory in one loop, or it would hang or see no answer.
    """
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
    """Return the body of the loop that loads the most weights.

    With no such loop, it returns `instructions` itself: the code is one step, or several unrolled.
    """
    loops = defaultdict(list)
    for each in instructions:
        loops[each.loop].append(each)
    streaming = [body for header, body in loops.items() if header and any(each.weight_bits for each in body)]
    return max(streaming, key=lambda body: sum(each.weight_bits for each in body), default=instructions)


class LoopStep(NamedTuple):
    """This describes a GEMM's main loop, for one program."""

    weight_bytes: float  # of one step
    steps: int


def step_costs(instructions: list[Instruction], steps: int) -> tuple[float, ...]:
    """Count the vector instructions, loads and matrix instructions in one step of the main loop."""
    body = weight_loop(instructions)
    matrix = sum(bool(MATRIX.match(each.text)) for each in body)
    vector = sum(each.text.startswith("v_") for each in body) - matrix
    loads = sum(bool(LOAD.match(each.text)) for each in body)
    is_unrolled = body is instructions
    steps_in_body = steps if is_unrolled else 1
    return vector / steps_in_body, loads / steps_in_body, matrix / steps_in_body


def statistics(
    kernel: "CompiledKernel", step: LoopStep | None = None, is_weight_load: IsWeightLoad = in_a_format
) -> KernelStatistics:
    """Read a compiled kernel's statistics. The figures of the main loop need `step`."""
    if "amdgcn" not in kernel.asm:
        matrix = re.search(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"])
        return KernelStatistics(kernel.metadata.shared, matrix_instruction=matrix[0] if matrix else "")
    assembly = kernel.asm["amdgcn"]
    target = kernel.metadata.target
    instructions = read_instructions(assembly, is_weight_load)

    def number(label: str) -> int:
        return int(re.findall(rf"{label}:\s+(\d+)", assembly)[0])

    matrices = Counter(MATRIX.findall(assembly))
    bits_by_width = Counter[int]()  # the weight bits that the loads of each width bring in
    for each in instructions:
        if each.weight_bits:
            bits_by_width[each.weight_bits] += each.weight_bits
    weight_load_places = [place for place, each in enumerate(instructions) if each.weight_bits]
    scratch_words = math.ceil(number("; ScratchSize") / 4)
    vector, loads, multiplies = step_costs(instructions, step.steps if step else 1)
    share = None
    if step and target.arch in AMD_TARGETS:
        lanes = kernel.metadata.num_warps * target.warp_size
        share = round(issue_share(vector * lanes, step.weight_bytes, target.arch), 3)
    return KernelStatistics(
        shared_bytes=kernel.metadata.shared,
        registers=number(r"\.vgpr_count"),
        spills=max(number(r"\.vgpr_spill_count"), scratch_words),
        occupancy=number("; Occupancy"),
        instructions=len(instructions),
        matrix_instruction=max(matrices, key=matrices.__getitem__, default=""),
        # Of the loads that bring in most of the weights' bytes.
        weight_load_bits=max(bits_by_width, key=bits_by_width.__getitem__, default=0),
        loop_vector_instructions=round(vector) if step else None,
        loop_loads=round(loads) if step else None,
        loop_matrix_instructions=round(multiplies) if step else None,
        issue_share=share,
        instructions_before_weights=weight_load_places[0] if weight_load_places else None,
        fences=sum(bool(FENCE.match(each.text)) for each in instructions),
    )
