"""An agent that writes turns of its own in the assistant's name, and whose tool can fail."""

import json
import urllib.error
import urllib.request

from megatron_rl import Unscorable

FEW_SHOT = [
    {"role": "user", "content": "What is 1 + 1?"},
    {"role": "assistant", "content": "It is 2."},
]
SUMMARY = {"role": "assistant", "content": "So far, I have tried a tool."}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def summarising(base_url, prompt, **_):
    question = {"role": "user", "content": prompt}
    messages, sums = [*FEW_SHOT, question], 0
    for turn in range(4):
        body = json.dumps({"messages": messages, "tools": [ADD]}).encode()
        try:
            with urllib.request.urlopen(f"{base_url}/chat/completions", body) as response:
                reply = json.load(response)["choices"][0]["message"]
        except urllib.error.HTTPError:
            break
        if "tool_calls" not in reply:
            break
        messages.append(reply)
        for call in reply["tool_calls"]:
            sums += call["function"]["name"] == "add"
            result = _result(**call["function"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if turn == 1:
            messages = [question, SUMMARY, {"role": "user", "content": "Go on."}]
    return {"reward": float(sums)}


def unreliable(base_url, prompt, **_):
    result = summarising(base_url, prompt)
    if result["reward"] == 0:
        raise KeyError("sum")
    if result["reward"] == 1:
        raise Unscorable("the judge is away")
    return result


def _result(name, arguments):
    if name != "add":
        return json.dumps({"error": f"there is no tool {name}"})
    return str(sum(json.loads(arguments).values()))
