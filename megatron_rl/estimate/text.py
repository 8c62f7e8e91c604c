"""The estimate in words: one line for a run's start, and a table for `plan`."""

from collections.abc import Iterator

from megatron_rl.estimate.parts import (
    GB,
    Decoding,
    Estimate,
    Part,
    PartSizes,
    RoleMemory,
    added,
    total,
)
from megatron_rl.estimate.steps import StepTime
from megatron_rl.runtime.cards import Ceilings
from megatron_rl.util.text import counted


def gigabytes(size: float) -> str:
    return f"{_number(size)} GB"


def memory_line(estimate: Estimate) -> str:
    roles = {"trains": estimate.trainer, "generates": estimate.generator}
    held = [f"{_itemised(role.parts)} while it {work}" for work, role in roles.items() if role]
    facts = [f"a rank holds up to {', and '.join(held)}"]
    if host := estimate.host:
        facts.append(f"it keeps {_itemised(host)} in host memory")
    if estimate.decoding:
        facts.append(describe_decoding(estimate.decoding))
    return "; ".join(facts)


def describe_decoding(decoding: Decoding) -> str:
    if not decoding.at_once:
        return "the KV cache has no room for a sequence of full length"
    if decoding.at_once == decoding.wanted:
        return f"a replica decodes its {counted(decoding.wanted, 'sequence')} at once"
    return (
        f"a replica decodes {decoding.at_once:,} of its {decoding.wanted:,} sequences at once, "
        "at their full length"
    )


def describe_peak(estimate: Estimate) -> str:
    hardware = estimate.hardware
    whose = "a rank's share of this machine" if hardware.is_cpu else "a GPU"
    reserved = "Python and its libraries" if hardware.is_cpu else "CUDA, NCCL and fragments"
    return (
        f"{gigabytes(estimate.peak)} of the {gigabytes(max(hardware.usable, 0))} that are usable; "
        f"{whose} has {gigabytes(hardware.memory)}, less a reserve of "
        f"{gigabytes(hardware.reserve)} for {reserved}"
    )


def describe_step(time: StepTime) -> str:
    work = f"{time.passes:,.0f} decode passes"
    if time.prefilled_again:
        work += f", and {time.prefilled_again:.2f} tokens prefilled again for each one sampled"
    if time.seconds is None:
        return work
    parts = {"to generate": time.rollout_seconds, "to train": time.training_seconds}
    each = ", ".join(f"{_seconds(own)} {what}" for what, own in parts.items() if own)
    return f"at least {_seconds(time.seconds)} ({each}), with {work}"


def describe_ceilings(ceilings: Ceilings | None) -> str:
    if not ceilings:
        return "no time is given, as the device's ceilings are unknown; see --peak-tflops"
    return (
        f"times are lower bounds, at {ceilings.flops / 1e12:,g} TFLOP/s and "
        f"{ceilings.memory_bandwidth / 1e9:,g} GB/s ({ceilings.name}); a real step takes longer"
    )


def describe_briefly(estimate: Estimate, time: StepTime | None) -> str:
    """Gives what a user would choose between two settings by."""
    facts = [f"peak {gigabytes(estimate.peak)}"]
    if time and time.seconds:
        facts.insert(0, f"at least {_seconds(time.seconds)} a step")
    if estimate.host:
        facts.append(f"{gigabytes(total(estimate.host))} of host memory a rank")
    if estimate.decoding:
        facts.append(f"{counted(estimate.decoding.at_once, 'sequence')} at once")
    return ", ".join(facts)


def memory_table(roles: dict[str, RoleMemory]) -> Iterator[str]:
    """Yields a row for each part, with a column for each role."""
    columns = roles.values()

    def row(name: str, cells: list[str]) -> str:
        return f"  {name:<28}" + "".join(f"{cell:>12}" for cell in cells)

    def sizes(name: str, values: list[float]) -> str:
        return row(name, [f"{value / GB:.2f}" if value else "-" for value in values])

    yield row("GB on the fullest rank", list(roles))
    for part in added(*(role.parts for role in columns)):
        yield sizes(part, [role.parts.get(part, 0) for role in columns])
    yield sizes("total", [role.peak for role in columns])
    for part in added(*(role.host for role in columns)):
        yield sizes(f"{part}, on the host", [role.host.get(part, 0) for role in columns])


def _itemised(parts: PartSizes) -> str:
    items = ", ".join(f"{part} {_number(parts[part])}" for part in Part if part in parts)
    return f"{gigabytes(total(parts))} ({items})"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _number(size: float) -> str:
    return f"{size / GB:,.2f}"
