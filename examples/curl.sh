#!/bin/sh
# Usage: sh examples/curl.sh [BASE_URL]
curl --silent --show-error --fail-with-body "${1:-http://127.0.0.1:8000}/v1/systemone" \
  --header "Content-Type: application/json" \
  --header "Authorization: Bearer ${FEV_API_KEY:-none}" \
  --data-binary "@$(dirname "$0")/typed-request.json"
