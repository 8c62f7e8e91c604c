"""The settings that take text, and the ways in which a secret can stand in one."""

import base64
import gzip
import json
from dataclasses import fields

from megatron_rl.config.peer_flags import PEER_FLAGS
from megatron_rl.config.sections import SECTIONS
from megatron_rl.config.settings import Flag, flag_name, json_object

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

IN_A_URL = [
    "http://bob:SECRET@localhost/score",
    "https://SECRET@localhost",
    "https://SECRET:@localhost",
    "http://bob:a@SECRET@localhost:80/",
    "http://bob:a/SECRET#b@localhost/",
    "http://localhost/?key=SECRET",
    "http://localhost/v1?model=judge&access_token=SECRET&n=1",
    "http://localhost/?next=http://localhost/?token=SECRET",
    "https://localhost/file?X-Amz-Signature=SECRET",
]
IN_TEXT = [
    *IN_A_URL,
    "Ask postgres://bob:SECRET@localhost/db, then stop.",
    'Send {"api_key": "SECRET"}',
    "Authorization: Bearer 0SECRET",
    "Authorization: Basic 00SECRET==",
    "X-Api-Key: 00SECRET",
    "host=db user=bob password=00SECRET dbname=x",
    "AccountName=a;AccountKey=00SECRET==;",
    "judge --api-key 00SECRET",
    "JUDGE_API_KEY=00SECRET",
]
IN_JSON = [
    *({"servers": [{"address": text}]} for text in IN_TEXT),
    {"api_key": "SECRET"},
    {"judge": {"openaiApiKey": "SECRET", "max_tokens": 4}},
    {"headers": {"Authorization": "Token SECRET"}},
    {"auth": ["bob", "SECRET"]},
    {"credentials": {"first": "SECRET"}},
    {"headers": [["x-api-key", "000000000000SECRET"]]},
    {"HF_TOKEN": "SECRET"},
    {"http://bob:SECRET@localhost": 0.5},
]


def all_flags():
    """Ours, and those of Megatron-LM and slime that are accepted."""
    own = {f.name: f.metadata["flag"] for kind in SECTIONS.values() for f in fields(kind)}
    others = {name: Flag("", row.parse) for name, row in PEER_FLAGS.items()}
    return {flag_name(name): flag for name, flag in (others | own).items() if flag.parse}


def takes_text(flag):
    """Whether its own parser accepts a URL, or JSON."""
    try:
        return not flag.choices and (flag.parse is json_object or bool(flag.parse(IN_A_URL[0])))
    except ValueError:
        return False


def planted(name, flag, secret):
    """Yields the words of this flag, once for each way of holding the secret."""
    ways = map(json.dumps, IN_JSON) if flag.parse is json_object else IN_TEXT
    for way in ways:
        yield [name, *["set"] * isinstance(flag.metavar, tuple), way.replace("SECRET", secret)]


def files_with(folder, *secrets):
    """Looks into every file's bytes, also for a password as HTTP's basic scheme writes it."""
    forms = [form for s in secrets for form in (s.encode(), base64.b64encode(b"bob:" + s.encode()))]
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [str(path) for path in paths for text in [_bytes(path)] if any(f in text for f in forms)]


def wandb_records(folder):
    """Returns what an offline run would upload, which its file splits into blocks."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    return _bytes(path)


def _bytes(path):
    content = path.read_bytes()
    if path.suffix == ".wandb":  # Each block of 32 KiB starts with a header of 7 bytes.
        return b"".join(content[at + 7 : at + 2**15] for at in range(0, len(content), 2**15))
    return gzip.decompress(content) if path.suffix == ".gz" else content
