"""Usage: python examples/in_process.py MODEL_DIR"""

import json
import sys
from pathlib import Path

from fev4b_vllm import Fev4B

request = json.loads(Path(__file__).with_name("typed-request.json").read_bytes())

with Fev4B(sys.argv[1]) as fev:
    print(json.dumps(fev.decide(request["state"], request["questions"]), indent=2))
