"""On PYTHONPATH, this makes a follower's steps hang or raise when the file in FAULT says so."""

import os
import time
from pathlib import Path

if "HEADRACE_CHILD_RANK" in os.environ:
    from headrace_workers.engine.runner import ModelRunner

    launch, order = ModelRunner.launch, Path(os.environ["FAULT"])

    def faulty_launch(self, plan):
        fault = order.read_text() if order.exists() else None
        if fault == "hang":
            time.sleep(3600)
        if fault == "raise":
            raise RuntimeError("an illegal memory access was encountered")
        return launch(self, plan)

    ModelRunner.launch = faulty_launch
