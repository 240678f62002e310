"""Reads from an op's names whether it computes, communicates or copies, and its module path.

Linen runs every method under `jax.named_scope`, so an op's name looks like
`jit(step)/transpose(jvp(Model))/while/body/checkpoint/layers/mlp/dot_general`. That is the
backward pass of `Model/layers/mlp`; the other parts are JAX's own.
"""

import functools
import itertools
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

_WRAPPED = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_FUNCTION_CALLS = {"jit", "pjit", "pmap", "xla_pmap", "xla_call"}
_JAX_PART = re.compile(
    r"while|scan|branch_\d+_fun|checkpoint|remat2?|rematted_computation|(closed|core|pallas)_call"
    r"|custom_(jvp|vjp)_call(_jaxpr)?|custom_lin|shard_map|shmap_body|jit|pjit"
    r"|.*(->|\[).*"  # An einsum's equation, or an argument's name.
)
# A capital begins the name of a class, as in Equinox's scope `eqx.nn.Linear`.
_METHOD = re.compile(r"(.+)\.[a-z_<][\w>]*")


def op_category(kind: str) -> str:
    """Classifies an opcode or a TPU category, or failing those an instruction's name."""
    kind = kind.replace("_", "-")
    if _COLLECTIVE.match(kind):
        return COLLECTIVES
    return COPIES if _COPY.match(kind) else COMPUTE


def kernel_category(name: str) -> str:
    """Of a GPU kernel or transfer."""
    if _COLLECTIVE_KERNEL.search(name):
        return COLLECTIVES
    return COPIES if _COPY_KERNEL.match(name) else COMPUTE


def is_control_flow(kind: str) -> bool:
    """Whether an opcode, or failing that a name, is of an op that runs other ops."""
    return _CONTROL_FLOW.match(kind) is not None


@functools.lru_cache(maxsize=4096)
def parse_op_name(op_name: str) -> tuple[str, bool]:
    """Returns the module path ("" if there is none) and whether the op is in the backward pass."""
    # XLA joins the names of merged ops with semicolons.
    parts = _split(op_name.partition(";")[0])
    if parts[-1].startswith("(") and parts[-1].endswith(")"):
        return _combined(parts[:-1], parts[-1][1:-1].split(":"))
    if re.fullmatch(r"[a-z_][a-z0-9_-]*(\[.*)?", parts[-1]) or len(parts) == 1:
        parts.pop()  # The primitive. A GPU fusion's name can end in a scope instead.
    path: list[str] = []
    depth_of: dict[str, int] = {}
    backward = False
    for index, part in enumerate(parts):
        if _is_loop_or_branch(parts, index):
            continue
        transforms = []
        while match := _WRAPPED.fullmatch(part):
            transforms.append(match[1])
            part = match[2]
        backward = backward or "transpose" in transforms
        if _FUNCTION_CALLS.intersection(transforms):
            _drop_repeated_tail(path)
            continue
        if "jvp" in transforms and part:
            # Under remat and custom_jvp the name starts again from the differentiated scope.
            del path[depth_of.setdefault(part, len(path)) :]
        for scope in part.split("/"):
            _enter(path, scope)
    return "/".join(path), backward


def _combined(prefix: list[str], members: list[str]) -> tuple[str, bool]:
    """A combined collective, `prefix/(a:b)`, belongs to the module that holds all its members."""
    parsed = [parse_op_name("/".join([*prefix, member])) for member in members]
    paths = [path.split("/") for path, _ in parsed if path]
    shared = itertools.takewhile(lambda scopes: len(set(scopes)) == 1, zip(*paths, strict=False))
    return "/".join(scopes[0] for scopes in shared), any(backward for _, backward in parsed)


def _split(op_name: str) -> list[str]:
    """Splits at the slashes that are outside brackets."""
    parts: list[str] = []
    depth = 0
    for piece in op_name.split("/"):
        if depth > 0:
            parts[-1] += "/" + piece
        else:
            parts.append(piece)
        depth += piece.count("(") + piece.count("[") - piece.count(")") - piece.count("]")
    return parts


def _is_loop_or_branch(parts: list[str], index: int) -> bool:
    """Tells JAX's `while/body` and `cond/branch_0_fun` from modules named `body` or `cond`."""
    if parts[index] in ("body", "cond", "body_pred") and parts[index - 1 : index] == ["while"]:
        return True
    following = parts[index + 1] if index + 1 < len(parts) else ""
    return parts[index] == "cond" and following.startswith("branch_")


def _enter(path: list[str], scope: str) -> None:
    if not scope or _JAX_PART.fullmatch(scope):
        return
    if method := _METHOD.fullmatch(scope):
        # Linen's `name.method` is the module `name`, which may be calling itself.
        scope = method[1]
        if path[-1:] == [scope]:
            return
    path.append(scope)


def _drop_repeated_tail(path: list[str]) -> None:
    """JAX 0.12 writes the scopes twice before a jitted function that is called in a loop."""
    for size in range(len(path) // 2, 0, -1):
        if path[-size:] == path[-2 * size : -size]:
            del path[-size:]
            return
