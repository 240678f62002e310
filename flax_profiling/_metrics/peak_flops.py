"""Peak dense bfloat16 rates, for MFU. docs/platforms.md gives the sources."""

import re

# Of one JAX device, by its `device_kind`. The first match counts.
_PEAK_TFLOPS = (
    (r"TPU v2", 22.5),  # A chip is two devices, as with v3, 7, 7x and 8i.
    (r"TPU v3", 61.5),
    (r"TPU v4 lite", 137.0),
    (r"TPU v4", 275.0),
    (r"TPU v5e|TPU v5 lite", 197.0),
    (r"TPU v5p?", 459.0),
    (r"TPU v6e|TPU v6 lite", 918.0),
    (r"TPU7x?", 1153.5),
    (r"TPU8i", 550.5),
    (r"TPU8t", 996.1),
    (r"NVIDIA A100.*", 312.0),
    (r"NVIDIA H100 PCIe", 756.0),
    (r"NVIDIA H[12]00 NVL", 835.0),
    (r"NVIDIA H100 80GB HBM3|NVIDIA H100 SXM.*|NVIDIA H200|NVIDIA GH200( .*)?", 989.0),
    (r"NVIDIA B[23]00( SXM.*|-SXM.*)?", 2250.0),
    (r"NVIDIA GB[23]00", 2500.0),
    (r"NVIDIA L4", 121.0),
    (r"NVIDIA L40S", 362.0),
    (r"AMD Instinct MI3(00|25)X", 1300.0),
    (r"AMD Instinct MI355X", 2500.0),
)


def peak_flops(device_kind: str) -> float | None:
    """None for a kind that is not listed: variants of one model differ too much to guess."""
    if "MIG" in device_kind.split():
        return None  # A slice's name does not give its share of the card's cores exactly.
    rates = (rate for pattern, rate in _PEAK_TFLOPS if re.fullmatch(pattern, device_kind))
    return next((rate * 1e12 for rate in rates), None)
