"""How far each model may be off, as a share of what it gives. A prediction's range is made from these.

They are estimates. The benchmarks show how often the ranges that they give hold the measured time.
"""

# All the kernels of a dry run or a plan together, by how they were timed.
KERNEL_ERROR = {"measured": 0.03, "scaled": 0.15, "modelled": 0.2, "unknown": 1.0}
KERNEL_ERROR_WITH_TABLES = 0.07  # near the median error of large kernels, on the rows that the fit did not see
ATTENTION_ERROR = {"cudnn": 0.12, "flash": 0.12, "efficient": 0.3}  # which differs more from release to release
# How many times as long PyTorch's deterministic kernels may take, by a pattern in the operator's name.
DETERMINISTIC_SLOWDOWNS = {
    "attention.*backward|convolution": 4,
    "index_(add|put|copy)|::(scatter|put_|cumsum)|(pad|upsample).*backward": 50,  # they sort, in place of atomic adds
}
EXPERT_OVERHEAD_ERROR = 1.0
SHORTEST_DOCUMENTS = 1024  # tokens, where attention is masked by documents of unknown lengths

# The host of a dry run or a plan.
HOST_ERROR = 1.0
TRACED_HOST_ERROR = 0.3
# Ranks that lag can add this share of the step beyond what is modelled, and the second for each doubling of the job.
RANK_LAG = 0.05  # benchmarks/calibration.py fits it, so that the range holds nine whole steps in ten
RANK_LAG_PER_DOUBLING = 0.01

# Traced kernels that move to another GPU, for each Method of predict/other_gpu.py. The errors of a job's kernels go
# the same way, so the first three are what nine in ten whole steps keep to, in benchmarks/dry_runs.py.
MOVE_ERROR = (0.22, 0.22, 0.22, 0.25, 0.3, 0.5)
LIBRARY_ERROR = 0.3  # attention and convolutions depend more on their libraries than matmuls do
OTHER_MAKER_FACTOR = 2
UNMEASURED_GPU_FACTOR = 1.5

HOST_PACE_ERROR = 0.1  # from one run to another, whose caches and clocks are in another state

# The change in a time that an edit of the model makes.
EDIT_ERROR = 0.15
EDIT_ERROR_ON_A_CPU = 0.25  # larger tensors fall out of its caches
EDIT_ERROR_WITHOUT_COST = 0.3

# One comm op. benchmarks/hardware.py measures errors of this size.
COMM_ERROR_WITHIN_A_NODE = 0.15
COMM_ERROR_BETWEEN_NODES = 0.35
# A bandwidth between nodes that nobody gave may be a quarter of the usual 400 Gb/s, or twice that.
GUESSED_BANDWIDTH_FACTORS = (0.25, 2)
