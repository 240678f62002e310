# Every setting of the example, under MaxText's names. Override any of them on the command line:
#   python examples/maxtext_like/train.py examples/maxtext_like/base.yml steps=50 run_name=mine

# Job
run_name: ""  # Empty starts a new, timestamped job. The same name is the same job.
base_output_directory: runs  # A local folder or gs://BUCKET/PATH.
steps: 200

# Model. A size of -1 takes the value of the preset.
model_name: gpt3-52k  # gpt3-52k, gpt3-1m or gpt3-85m
base_emb_dim: -1
base_mlp_dim: -1
base_num_decoder_layers: -1
base_num_query_heads: -1
head_dim: -1
dtype: float32  # Of the activations: float32 or bfloat16. Weights are float32.
init_weights_seed: 0

# Data
dataset_type: text  # text or synthetic
dataset_path: ""  # A text file or a folder of them. Empty reads Python's standard library.
per_device_batch_size: 8
max_target_length: 128
data_shuffle_seed: 0

# Optimiser: AdamW with linear warm-up and cosine decay
learning_rate: 1.0e-2
warmup_steps_fraction: 0.1
learning_rate_final_fraction: 0.1
gradient_clipping_threshold: 1.0  # 0 turns clipping off.
adam_b1: 0.9
adam_b2: 0.95
adam_weight_decay: 0.1

# Evaluation on held-out data
eval_interval: 50  # -1 turns it off.
eval_steps: 4

# Profiler
profiler: xplane  # xplane, nsys, or "" for none
skip_first_n_steps_for_profiler: 1
profiler_steps: 5
profile_periodically_period: -1
upload_all_profiler_results: false
profile_cleanly: true  # Always so: a trace holds exactly its steps.
profile_on_anomaly: true  # Also capture when steps become slow.

# Metrics
log_period: 100
enable_tensorboard: true
metrics_file: ""
gcs_metrics: false
peak_flops_per_device: 0  # For MFU. 0 looks the device up.

# Goodput and health
enable_goodput_recording: true
monitor_goodput: true
goodput_upload_interval_seconds: 30
abort_on_nan_loss: true

# Checkpoints
enable_checkpointing: true
checkpoint_period: 100

# Managed runs. managed_profiler* are other names for managed_mldiagnostics*.
managed_mldiagnostics: false
managed_mldiagnostics_run_group: ""
managed_mldiagnostics_project: ""
managed_mldiagnostics_region: ""
managed_mldiagnostics_on_demand_profiling: false
enable_wandb: false
wandb_project_name: ""
wandb_run_name: ""

# Devices. Batches are split over all of them, and weights over groups of this size.
ici_fsdp_parallelism: -1  # -1 is all devices; 1 is plain data parallelism.

# Several processes: give each the same address and count, and its own id from 0.
coordinator_address: ""  # HOST:PORT of process 0
num_processes: 1
process_id: 0
