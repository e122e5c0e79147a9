import torch

from tsm import progress


def test_a_terminal_shows_loss_and_speed(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    with progress.ProgressBar("epoch 1/2", total=8) as bar:
        bar.advance(4, torch.tensor(6.0))
    out, err = capsys.readouterr()
    assert out == ""
    assert all(text in err for text in ("epoch 1/2", "4/8", "loss 1.500", "clips/s"))
