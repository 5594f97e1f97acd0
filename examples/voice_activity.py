"""Find the speech in a recording, frame by frame, with the Silero voice detector.

    python examples/voice_activity.py silero_vad.onnx RECORDING.wav

The recording has 16-bit samples at 8 or 16 kHz. This needs the `onnx` extra.
"""

import argparse
import asyncio
import itertools
import wave
from collections.abc import AsyncIterator, Iterator
from os import PathLike
from typing import Any

import numpy as np

import dataflow as df

FRAME_SECONDS = 0.032
THRESHOLD = 0.5


def read_wav(path: str | PathLike[str]) -> tuple[Any, int]:
    with open(path, "rb") as file, wave.open(file) as recording:
        channels, width, rate, count, *_ = recording.getparams()
        if width != 2 or rate not in (8000, 16000):
            raise ValueError(f"need 16 bits at 8 or 16 kHz, and found {8 * width} at {rate} Hz")
        samples = np.frombuffer(recording.readframes(count), "<i2").reshape(-1, channels)
    return samples.mean(axis=1, dtype=np.float32) / 32768, rate


def frames(samples: Any, rate: int) -> Iterator[Any]:
    """The model takes each frame with the last eighth of the one before it."""
    size = round(FRAME_SECONDS * rate)
    context = size // 8
    padded = np.pad(samples, (context, 0))
    for start in range(0, len(samples) - size + 1, size):
        yield padded[None, start : start + context + size]


async def probabilities(
    session: df.Session, model: df.Graph, samples: Any, rate: int
) -> AsyncIterator[float]:
    """How likely each frame is to be speech. The event loop stays free while the model runs."""
    state = np.zeros((2, 1, 128), np.float32)
    for frame in frames(samples, rate):
        result = await session.run(model, {"input": frame, "state": state, "sr": rate})
        state = result["stateN"]
        yield result["output"].item()


async def report(model: df.Graph, samples: Any, rate: int) -> None:
    async with df.Session() as session:
        speech = [p > THRESHOLD async for p in probabilities(session, model, samples, rate)]
    print(f"{sum(speech)} of {len(speech)} frames are speech.")
    end = 0.0
    for is_speech, group in itertools.groupby(speech):
        start, end = end, end + FRAME_SECONDS * len(list(group))
        if is_speech:
            print(f"{start:7.2f} s to {end:7.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="silero_vad.onnx")
    parser.add_argument("recording", metavar="RECORDING.wav")
    paths = parser.parse_args()
    try:
        model = df.load(paths.model)
    except (OSError, df.FormatError) as error:
        parser.error(str(error))
    try:
        samples, rate = read_wav(paths.recording)
    except (OSError, EOFError, ValueError, wave.Error) as error:
        parser.error(f"{paths.recording}: {error}")
    asyncio.run(report(model, samples, rate))


if __name__ == "__main__":
    main()
