"""Secrets stay out of whatever distcompat quotes, and the rest of a message stays whole."""

import json
import random
import string

import pytest
from ranks import ROOT

from distcompat.cli import main
from distcompat.environment.secrets import clean
from distcompat.errors import summarize

pytestmark = pytest.mark.stack_independent

LABELLED = [
    '{"password": "SECRET"}',
    r"{\"password\": \"SECRET\"}",
    "{'api_key': 'SECRET', 'lr': 1}",
    "{'token': 'SECRET'}",
    "environ({'WANDB_API_KEY': 'SECRET'})",
    "os.environ['HF_TOKEN'] = 'SECRET'",
    "Command '['train.py', '--hf-token', 'SECRET']' returned 1",
    "train.py --password SECRET --lr 1",
    "train.py --token=SECRET",
    "train.py --wandb_key SECRET",
    "{'Authorization': 'Basic SECRET=='}",
    "Authorization: Basic SECRET",
    "Proxy-Authorization: Digest username=me, response=SECRET",
    "[(b'x-api-key', b'SECRET')]",
    "Cookie: theme=dark; session=SECRET",
    "API key: SECRET is invalid",
    "aws_secret_access_key=SECRET",
    "keystore_password=SECRET",
    "--store-password SECRET",
    "KERBEROS_PASSWORD=SECRET",
    "whisper_api_key=SECRET",
    "SPLUNK_TOKEN=SECRET",
    "developer_token='SECRET'",
    "HF_TOKEN_WRITE=SECRET",
    "secret_key_base: SECRET",
    "Secret_KEY_ID=SECRET",
    "aws_access_key_id = SECRET",
    "password:\n  SECRET",
    "API key:\r\n\r\nSECRET",
    "password: |\n  SECRET",
    '{"api_key":\n  "SECRET"}',
    "password = (\n  'SECRET'\n)",
    "train.py --hf-token \\\n  SECRET --lr 1",
    "train.py --hf-token\nSECRET",
    "- name: HF_TOKEN\n  value: SECRET",
    "<password>\n  SECRET\n</password>",
    "Namespace(clientSecret='a b SECRET', lr=1)",
    r'password="a\"SECRET"',
    "password='cut short SECRET",
    "db.password = a,b&SECRET",
    "passphrase: correct horse SECRET",
    "<password>SECRET</password>",
    "auth=('me', 'SECRET')",
    "Server=db;Uid=me;Pwd=SECRET;",
    "https://me:SECRET@host/report.json",
    "https://me:a/b@SECRET@host/report.json",
    "redis://:SECRET@host",
    "https://SECRET@host/repository.git",
    "me:SECRET@host:5432",
    "https://host/f?sv=1&sig=SECRET",
    "https://host/f?X-Amz-Signature=SECRET",
    "curl -u me:SECRET host",
    "docker login -u me -p SECRET host",
]


@pytest.mark.parametrize("line", LABELLED)
def test_a_labelled_secret_is_taken_out_however_plain_it_looks(line):
    for secret in ("zebra", "Zq8xK2mPv9Lw4Rt7Yb3Nc6Hd", "31415926"):
        cleaned = clean(f"failed: {line.replace('SECRET', secret, 1)}\nnext line")
        assert secret not in cleaned
        assert cleaned.startswith("failed: ") and cleaned.endswith("\nnext line")
        assert clean(cleaned) == cleaned


@pytest.mark.parametrize(
    "line", ["Bearer {}", "the password is {}.", "bad token: {}", "Incorrect API key provided: {}"]
)
def test_a_secret_that_a_sentence_names_is_taken_out(line):
    assert clean(line.format("zebra77")) == line.format("***")


def test_a_secret_with_no_label_is_known_by_its_look():
    draw = random.Random(0)

    def drawn(letters, count):
        return "".join(draw.choices(letters, k=count))

    mixed = string.ascii_letters + string.digits
    for secret in [
        "hf_" + drawn(string.ascii_letters, 34),
        "ghp_" + drawn(mixed, 36),
        "AKIA" + drawn(string.ascii_uppercase, 16),
        f"eyJ{drawn(mixed, 20)}.{drawn(mixed, 30)}.{drawn(mixed, 30)}",
        drawn("0123456789abcdef", 40),
        drawn(mixed, 24),
        drawn(mixed + "+/", 40),
    ]:
        assert clean(f"cannot use {secret} here") == "cannot use *** here"
    begin, end = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
    assert clean(f"{begin}\nzebra zebra\nzebra\n{end}") == f"{begin}***{end}"


def test_a_secret_of_this_process_is_known_by_its_value(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "zebra77")
    assert clean("no such user: zebra77") == "no such user: ***"


@pytest.mark.parametrize(
    "line",
    [
        "Missing key in checkpoint state_dict: model.layers.0.attention.wq.weight.",
        "store->get('0') got error: wait timeout after 600ms, keys: /default_pg/0//cuda//0",
        "retrieving ncclUniqueId from [0] via c10d key-value store by key '0:1'",
        "Unexpected key: layers.0.conv1.weight",
        "in the backward pass: expected 3 gradients, max_tokens=4096",
        "tokenizer_pad_token='<pad>', padToken='<pad>', --eos-token </s>, flops_per_token=6",
        "hf_token_path=/home/me/token, password_file=/run/pw, secret_name=db",
        "pad_token='<pad>', eos_token_id=2, token=None, token_id=7",
        "HF_TOKEN=\nRANK=1",
        "secret:\n  name: db",
        "Missing key:\nlayers.0.weight",
        "wrong password\nTraceback (most recent call last):",
        "undefined symbol: _ZN3c106detail14torchCheckFailEPKcS2_jRKSsIcESaIcEE",
        "c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout in DistributedDataParallelCPU",
        "/hub/models--Qwen--Qwen2-7B/snapshots/453ed1575b739b5b03ce3758b23befdb0967f40e/a.json",
        "git+https://example.org/pytorch/pytorch@main tcp://10.0.0.1:29500",
        "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6 on x4304c1s6b0n0",
    ],
)
def test_what_a_reader_needs_stays(line):
    assert clean(line) == line


@pytest.mark.parametrize(
    "piece",
    [
        "password:\n",
        "pwd>  ",
        "a",
        "a1",
        "://",
        "key ",
        "token=",
        "a:b=",
        "password:'\\",
        "pwd=.",
        "login ",
        "aB/",
    ],
)
def test_a_long_line_is_cleaned(piece):
    """A pattern that took quadratic time would not end."""
    assert clean(f"{piece * (100_000 // len(piece))}\n--password zebra").endswith("***")


def test_a_summary_is_cleaned_before_it_is_cut():
    assert "zebra" not in summarize(OSError(f"{'x' * 220} https://me:zebra77zebra77@host"))


def test_explain_quotes_no_secret(capsys):
    for line in LABELLED:
        for flags in ([], ["--json"]):
            main(["explain", *flags, f"[rank1]: ValueError: {line.replace('SECRET', 'zebra')}\n."])
            output = capsys.readouterr().out
            assert ("***" in output or "\n" in line) and "zebra" not in output


def test_the_doctor_cleans_a_saved_report_and_its_own_errors(tmp_path, capsys):
    url = "https://me:zebra@host/report.json"
    report = json.loads((ROOT / "tests" / "data" / "reports" / "schema-1.json").read_text())
    report["facts"]["variables"]["DISTCOMPAT_FROM"] = url
    report["findings"].append({"id": "job", "severity": "error", "message": url, "fix": url})
    report["stacks"]["rank 0"] = url
    (saved := tmp_path / "saved.json").write_text(json.dumps(report))
    for arguments in ([saved], [saved, "--json"], [saved, "--markdown"], [url]):
        main(["doctor", "--from", *map(str, arguments)])
        output = "".join(capsys.readouterr())
        assert "@host" in output and "zebra" not in output
