"""Tells compute, collectives and copies apart."""

import re

COMPUTE, COLLECTIVES, COPIES = "compute", "collectives", "copies"
CATEGORIES = (COMPUTE, COLLECTIVES, COPIES)
"""In order of precedence: time in which several run counts as the first."""

# HLO opcodes and TPU categories, then the JAX primitives after which instructions are named.
# Slices of TPUs reach each other through their hosts, with `host send` and `host recv`.
_COLLECTIVE = re.compile(
    r"(ragged-|async-)?(all-(reduce|gather|to-all)|reduce-scatter|collective|(host[ -])?(send|recv)"
    r"|megacore fusion|psum|pmax|pmin|ppermute|pbroadcast)\b"
)
_COPY = re.compile(r"(wrapped-)?(copy|infeed|outfeed)\b(?!.*fusion)")
_CONTROL_FLOW = re.compile(r"(while|conditional|cond|call|closed_call)(\.|$)")
_COLLECTIVE_KERNEL = re.compile(r"[nr]ccl|msccl|nvshmem|rocshmem", re.IGNORECASE)
_COPY_KERNEL = re.compile(r"mem(cpy|set)|__amd_rocclr_(copy|fill)", re.IGNORECASE)


def op_category(kind: str) -> str:
    """Classifies an opcode or a TPU category, or failing those an instruction's name."""
    kind = kind.replace("_", "-")
    if _COLLECTIVE.match(kind):
        return COLLECTIVES
    return COPIES if _COPY.match(kind) else COMPUTE


def kernel_category(name: str) -> str:
    """Classifies a GPU kernel or transfer by its name."""
    if _COLLECTIVE_KERNEL.search(name):
        return COLLECTIVES
    return COPIES if _COPY_KERNEL.match(name) else COMPUTE


def is_control_flow(kind: str) -> bool:
    """Whether an opcode, or failing that a name, is of an op that runs other ops."""
    return _CONTROL_FLOW.match(kind) is not None
