from numba import config

from support.ede_files import generate_contents


def test_warm_up_needs_a_model_and_a_writable_cache(run_ede, run_refused, tmp_path, monkeypatch):
    generate_contents().save("model.ede")
    result = run_ede("warm-up", "model.ede")
    assert result.status == 0 and "cached" in result.out
    assert "absent.ede" in run_refused("warm-up", "absent.ede")
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "model.ede"))
    assert "NUMBA_CACHE_DIR" in run_refused("warm-up", "model.ede")
