from hypothesis import strategies as st

_CONTROL = ["<|im_start|>", "<|im_end|>", "<|fim_suffix|>", "<|endoftext|>", "<|", "|>", "{{ 1 }}", "{% x %}", "\r\n"]

texts = st.lists(st.text(max_size=8) | st.sampled_from(_CONTROL), max_size=5).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
contents = texts | st.lists(json_values, max_size=2) | st.dictionaries(texts, json_values, max_size=2)
_optional = st.none() | contents
_names = texts.filter(bool)


def _question(kind, criteria):
    return st.fixed_dictionaries({"type": st.just(kind), "criteria": criteria}, optional={"instructions": _optional})


questions = (
    _question("noul", st.none() | st.fixed_dictionaries({}, optional={"true": _optional, "false": _optional}))
    | _question("choice", st.dictionaries(_names, _optional, min_size=1, max_size=4))
    | _question("score", st.lists(contents, min_size=2, max_size=4))
)
requests = st.fixed_dictionaries(
    {"state": contents, "questions": st.dictionaries(_names, questions, min_size=1, max_size=3)}
)
