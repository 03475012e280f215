"""Usage: python examples/sdk.py [BASE_URL]"""

import json
import os
import sys
from pathlib import Path

from typesafe_sdk import TypeSafeClient

request = json.loads(Path(__file__).with_name("typed-request.json").read_bytes())
base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"

# The SDK insists on a key. A server without FEV_API_KEY accepts any. A CPU may need more than its default 10 s.
with TypeSafeClient(base_url=base_url, api_key=os.environ.get("FEV_API_KEY", "none"), timeout=120) as client:
    response = client.system_one(request["state"], request["questions"], model=request["model"])

print(response.model_dump_json(indent=2))
