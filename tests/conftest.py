import os

import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["TOSAC_CHECK"] = "1"
os.environ["TOSAC_CACHE"] = "off"  # No test may see the results of another, or write to the user's folder.
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis mixes in literals from whichever local modules are imported, so the examples would depend on test order.
providers.is_local_module_file = lambda _: False
