// The request as code to paste. The key is never in it: both read FEV_API_KEY.

import { byId } from "./dom.js";
import { PYTHON_STYLE, write } from "./json.js";

const baseUrl = () => new URL(".", location.href).href.slice(0, -1);
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const SNIPPETS = {
  // The shell expands nothing in a quoted here-document, and no line of JSON can be its end.
  curl: (request) => `curl ${shellQuoted(`${baseUrl()}/v1/systemone`)} \\
  --header "Authorization: Bearer \${FEV_API_KEY:-none}" \\
  --header "Content-Type: application/json" \\
  --data-binary @- <<'END'
${write(request)}
END
`,
  python: (request) => `import os

from typesafe_sdk import TypeSafeClient

state = ${write(request.get("state"), PYTHON_STYLE)}
questions = ${write(request.get("questions"), PYTHON_STYLE)}

key = os.environ.get("FEV_API_KEY", "").strip() or "none"
with TypeSafeClient(base_url=${write(baseUrl())}, api_key=key, timeout=120) as client:
    response = client.system_one(state, questions, model=${write(request.get("model"))})
print(response.model_dump_json(indent=2))
`,
};

export async function copySnippet(language, request) {
  const text = byId("snippet-text");
  text.value = SNIPPETS[language](request);
  byId("snippet").hidden = false;
  try {
    await navigator.clipboard.writeText(text.value);
    byId("snippet-status").textContent = "Copied.";
  } catch {
    // Browsers give a page the clipboard only on HTTPS and on localhost.
    text.focus();
    text.select();
    byId("snippet-status").textContent = "Press Ctrl+C to copy it.";
  }
}

export function hideSnippet() {
  byId("snippet").hidden = true;
}
