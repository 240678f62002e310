"""The type and the range of every setting. Their defaults are in base.yml."""

import dataclasses
from typing import Annotated, Literal, NamedTuple


class ConfigError(ValueError):
    """A mistake in the settings or the data, worded for whoever made it."""


class Range(NamedTuple):
    low: float
    high: float = float("inf")


Positive = Annotated[int, Range(1)]
Count = Annotated[int, Range(0)]
Unsettable = Annotated[int, Range(-1)]  # -1 is MaxText's "off" or "choose for me".
Seed = Annotated[int, Range(0, 2**32 - 1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_SIZES = (
    "base_emb_dim",
    "base_mlp_dim",
    "base_num_decoder_layers",
    "base_num_query_heads",
    "head_dim",
)
# Named after their number of weights.
PRESETS = {
    "gpt3-52k": dict(zip(_SIZES, (48, 112, 2, 4, 12), strict=True)),
    "gpt3-1m": dict(zip(_SIZES, (128, 512, 5, 4, 32), strict=True)),
    "gpt3-85m": dict(zip(_SIZES, (768, 3072, 12, 12, 64), strict=True)),
}


@dataclasses.dataclass(frozen=True)
class Config:
    run_name: str
    base_output_directory: str
    steps: Positive

    model_name: Literal["gpt3-52k", "gpt3-1m", "gpt3-85m"]
    base_emb_dim: Unsettable
    base_mlp_dim: Unsettable
    base_num_decoder_layers: Unsettable
    base_num_query_heads: Unsettable
    head_dim: Unsettable
    dtype: Literal["float32", "bfloat16"]
    init_weights_seed: Seed

    dataset_type: Literal["text", "synthetic"]
    dataset_path: str
    per_device_batch_size: Positive
    max_target_length: Positive
    data_shuffle_seed: Seed

    learning_rate: Amount
    warmup_steps_fraction: Fraction
    learning_rate_final_fraction: Fraction
    gradient_clipping_threshold: Amount
    adam_b1: Fraction
    adam_b2: Fraction
    adam_weight_decay: Amount

    eval_interval: Unsettable
    eval_steps: Positive

    profiler: Literal["", "xplane", "nsys"]
    skip_first_n_steps_for_profiler: Count
    profiler_steps: Positive
    profile_periodically_period: Unsettable
    upload_all_profiler_results: bool
    profile_cleanly: bool
    profile_on_anomaly: bool

    log_period: Positive
    enable_tensorboard: bool
    metrics_file: str
    gcs_metrics: bool
    peak_flops_per_device: Amount

    enable_goodput_recording: bool
    monitor_goodput: bool
    goodput_upload_interval_seconds: Amount
    abort_on_nan_loss: bool

    enable_checkpointing: bool
    checkpoint_period: Positive

    managed_mldiagnostics: bool
    managed_mldiagnostics_run_group: str
    managed_mldiagnostics_project: str
    managed_mldiagnostics_region: str
    managed_mldiagnostics_on_demand_profiling: bool
    enable_wandb: bool
    wandb_project_name: str
    wandb_run_name: str

    ici_fsdp_parallelism: Unsettable

    coordinator_address: str
    num_processes: Positive
    process_id: Count

    def __post_init__(self) -> None:
        for key in (*_SIZES, "ici_fsdp_parallelism"):
            if getattr(self, key) == 0:
                raise ConfigError(f"{key} cannot be 0; give a size, or -1 for the default")
        if self.head_dim % 2:
            raise ConfigError(f"head_dim must be even for rotary positions, not {self.head_dim}")
        if not self.base_output_directory:
            raise ConfigError("base_output_directory is empty; give a folder or gs://BUCKET/PATH")
        if self.process_id >= self.num_processes:
            raise ConfigError(
                f"process_id={self.process_id} needs a larger num_processes than "
                f"{self.num_processes}; ids count from 0"
            )
        if self.num_processes > 1 and not self.coordinator_address.rpartition(":")[2].isdigit():
            raise ConfigError("several processes need coordinator_address=HOST:PORT of process 0")
        if self.coordinator_address and self.num_processes == 1:
            raise ConfigError("coordinator_address needs num_processes and process_id as well")
