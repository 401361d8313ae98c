import re
import subprocess
from pathlib import Path

import pytest

import rfx
from examples import demo
from rfx._engines import native

TEXT = "Well, the café is open.\n\n...\nYes!\n"


def run(tmp_path, capsys, content):
    path = tmp_path / "my text.txt"
    path.write_bytes(content)
    demo.main([str(path)])
    return capsys.readouterr().out.partition("Time for all batches")[0]


def test_the_default_text_runs_on_every_backend_through_the_kernels(capsys):
    demo.main([])
    out = capsys.readouterr().out
    assert int(re.search(r"Sequences: ([\d,]+)", out)[1].replace(",", "")) > 1000
    assert "numpy, torch, tf and hand-written torch give identical results" in out
    assert 30 < int(re.search(r"Padding saved: (\d+)%", out)[1]) < 100
    for backend in demo.BACKENDS:
        assert re.search(rf"on {backend}: +.*pack \d+, pad \d+.*take \d+", out)
        assert re.search(rf"rfx on {backend} +[\d.]+ ms", out)
    assert "each of 48 sequences gets what it would alone" in out
    assert re.fullmatch(r"  rfx_torch.call +[\d.]+ ms +[\d.]+ times as fast", out.splitlines()[-1])


def test_a_model_that_sees_the_padding_fails_the_demo(tmp_path, capsys, monkeypatch):
    def unmasked(model, ids):
        return rfx.apply(model, ids, in_dims=ids.dims[1], out_dims=[ids.dims[1], rfx.Dim(128)], pad_value=0)

    monkeypatch.setattr("rfx_torch.call", unmasked)
    with pytest.raises(SystemExit, match="differs by .* from that of each sequence alone"):
        run(tmp_path, capsys, TEXT.encode())


def test_each_step_does_what_the_demo_says(monkeypatch):
    monkeypatch.setattr(demo, "KNOWN", 4)
    sequences = demo.tokenize(["a, b c. a", "!", "b a, rare"])
    vocabulary = demo.Vocabulary(sequences)
    steps = demo.with_rfx(vocabulary.batch(sequences))
    assert vocabulary.text(steps["packed"].to_list()) == "a b c a b a <unk>"
    assert list(map(vocabulary.text, steps["targets"].to_list())) == ["b , c a <unk> a", "<unk>", "a <unk> , <unk>"]
    table = vocabulary.table.to_list()
    assert steps["inputs"].to_list() == [[table[i] for i in ids] for ids in steps["words"].to_list()]


def test_a_users_file_has_one_sequence_a_line(tmp_path, capsys):
    out = run(tmp_path, capsys, TEXT.encode())
    assert "Sequences: 3, tokens: 12, batches: 1" in out
    assert "the , café is open open ." in out
    assert "Padding saved: 60%. Packing embedded 6 words in place of 15" in out


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT.replace("é", "e\u0301").strip()],
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, capsys, text):
    assert run(tmp_path, capsys, text.encode()) == run(tmp_path, capsys, TEXT.encode())


def test_a_file_without_a_word_runs(tmp_path, capsys):
    assert "embedded 0 words" in run(tmp_path, capsys, b"?!\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [(TEXT.encode("cp1252"), "not UTF-8"), (TEXT.encode("utf-16"), "not UTF-8"), (b"", "no text"), (b" \n", "no text")],
)
def test_a_file_that_is_not_text_is_refused(tmp_path, capsys, content, message):
    with pytest.raises(SystemExit, match=f"my text.txt .*{message}"):
        run(tmp_path, capsys, content)


@pytest.mark.parametrize(("name", "cause"), [("missing.txt", "No such file"), (".", "Is a directory")])
def test_a_path_that_cannot_be_read_is_refused(tmp_path, name, cause):
    with pytest.raises(SystemExit, match=f"Cannot read .*{cause}"):
        demo.main([str(tmp_path / name)])


def test_a_disagreement_fails_the_demo(tmp_path, capsys, monkeypatch):
    by_hand = demo.by_hand
    monkeypatch.setattr(demo, "by_hand", lambda *arrays: [result + 1 for result in by_hand(*arrays)])
    with pytest.raises(SystemExit, match="inputs on numpy differ"):
        run(tmp_path, capsys, TEXT.encode())


def test_the_demo_says_so_when_no_kernel_ran(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(native, "kernels", None)
    assert run(tmp_path, capsys, TEXT.encode()).count("none; the portable way") == 3


@pytest.mark.parametrize("name", [None, "my text.txt", 'it\'s "$HOME".txt'])
def test_make_hands_the_path_over_as_it_is(name, monkeypatch):
    for inherited in ("MAKEFLAGS", "FILE"):
        monkeypatch.delenv(inherited, raising=False)
    command = ["make", "-s", "demo", "KERNELS=", r"PY=printf '%s\n'", *([f"FILE={name}"] if name else [])]
    out = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert out.splitlines() == ["examples/demo.py", *(["--", name] if name else [])]
