import io
import wave

import numpy as np
import pytest
import synthetic

from grad_plugins import Record, sonify


def with_norms(*norms):
    """One step, with a layer for each norm."""
    record = synthetic.healthy([f"layer{i}.weight" for i in range(len(norms))], 1)
    record["norm"][0] = norms
    return record


def decode(sound):
    with wave.open(io.BytesIO(sound.wav)) as file:
        assert (file.getnchannels(), file.getsampwidth()) == (1, 2)
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        return samples, file.getframerate()


def slots(sound):
    """Samples as [step, slot, time]. The default gap is the last two slots."""
    return decode(sound)[0].reshape(len(sound.steps), len(sound.layers) + 2, -1)


def pitches(sound):
    rate = decode(sound)[1]
    return abs(np.fft.rfft(slots(sound)[:, :-2], rate)).argmax(-1)


def test_log_pitch_rises_an_octave_for_each_factor_of_1000_in_model_order():
    sound = sonify(with_norms(1e-2, 1e-8, 1e-5, 10))
    assert pitches(sound)[0] == pytest.approx([800, 200, 400, 1600], rel=0.01)
    assert sound.layers == ["layer0", "layer1", "layer2", "layer3"]


def test_pitch_does_not_depend_on_the_rest_of_the_run():
    assert pitches(sonify(with_norms(1e-3, 1e-9)))[0, 0] == pitches(sonify(with_norms(1e-3)))[0, 0]


def test_linear_pitch_and_the_settings():
    options = {"base_pitch": 300, "sample_rate": 8000, "tone_seconds": 0.05}
    sound = sonify(with_norms(1, 12, 1e30), pitch="linear", **options)
    assert pitches(sound)[0] == pytest.approx([400, 1500, 3600], rel=0.01)
    samples, rate = decode(sound)
    assert (len(samples), rate, sound.seconds) == (2000, 8000, 0.25)
    assert sonify(with_norms(1), tone_seconds=0.1, gap_seconds=0.4).seconds == 0.5


def test_extreme_norms_stay_audible_and_ordered():
    low, middle, high = pitches(sonify(with_norms(1e-30, 1, 1e30)))[0]
    assert 60 < low < middle < high < 8000


def test_tones_neither_click_nor_clip():
    sound = sonify(synthetic.healthy(rows=5))
    samples, rate = decode(sound)
    steepest = 0.25 * 2 * np.pi * pitches(sound).max() / rate
    assert abs(np.diff(samples)).max() < 1.05 * steepest
    assert abs(slots(sound)[..., [0, 1, -2, -1]]).max() < 1e-3
    assert 0.2 < abs(samples).max() < 0.3 and not slots(sound)[:, -2:].any()


def test_zero_and_missing_are_silent_and_nan_is_noise():
    record = with_norms(1, 1, 1, 1)
    for index, what in enumerate((0, "missing", "nonfinite")):
        synthetic.plant(record, what, f"layer{index}")
    zero, missing, noise, tone = slots(sonify(record))[0, :4]
    assert not zero.any() and not missing.any()
    power = abs(np.fft.rfft([noise, tone])) ** 2
    concentration = power.max(-1) / power.sum(-1)
    assert concentration[0] < 0.03 and concentration[1] > 0.3
    assert tone.std() < noise.std() and abs(noise).max() < 0.9


def test_a_large_long_run_is_condensed_and_keeps_its_spike_and_its_nan():
    record = synthetic.healthy(150, 1000)
    synthetic.plant(record, 1e6, "head", 501)
    synthetic.plant(record, "nonfinite", "embed.bias", 703)
    sound = sonify(record, sample_rate=8000)
    assert 20 < sound.seconds <= 30 and len(sound.layers) <= 8
    spike, nan = np.searchsorted(sound.steps, [501, 703], "right") - 1
    assert pitches(sound)[:, -1].argmax() == spike
    assert np.argwhere(abs(slots(sound)).max(-1) > 0.4).tolist() == [[nan, 0]]


def test_condensing_can_be_turned_off():
    record = synthetic.healthy(40, 70, every=3)
    sound = sonify(record, max_seconds=None, max_tones=None, sample_rate=4000)
    assert len(sound.layers) == 20 and sound.steps.tolist() == record.steps.tolist()


def test_file_and_player(tmp_path):
    sound = sonify(synthetic.healthy(), tmp_path / "run.wav", layers="classifier", only="weight")
    assert (tmp_path / "run.wav").read_bytes() == sound.wav
    assert repr(sound) == "Sound(5.4 s, 60 groups of 1 tone)"
    assert sound._repr_html_().startswith('<audio controls src="data:audio/wav;base64,UklGR')


@pytest.mark.parametrize(
    "option",
    [
        {"pitch": "sqrt"},
        {"sample_rate": 44.1},
        {"base_pitch": 30_000},
        {"tone_seconds": 0},
        {"gap_seconds": float("nan")},
        {"max_tones": 0},
        {"max_seconds": 0.01},
        {"max_seconds": None, "tone_seconds": 10, "sample_rate": 192_000},
    ],
)
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sonify(synthetic.healthy(), **option)


def test_an_empty_record_is_explained():
    with pytest.raises(ValueError, match="no gradients to play"):
        sonify(Record.empty())
