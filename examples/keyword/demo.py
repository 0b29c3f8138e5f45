"""From a WAV file to a keyword on an emulated Cortex-M4, with no float and no code for features.

    python examples/keyword/demo.py [FILE.wav ...]

With no file it synthesises one for each word. It needs arm-none-eabi-gcc and qemu-system-arm.
"""

import shutil
import subprocess
import sys
import wave
from pathlib import Path

from voices import RATE, TEST_SEED, WORDS, recordings

import qir

HERE, BUILD = Path(__file__).resolve().parent, Path("build", "keyword")
COMPILE = "arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mthumb -mfloat-abi=soft --specs=rdimon.specs -I."
EMULATE = "qemu-system-arm -M mps2-an386 -nographic -semihosting -kernel firmware.elf"


def build_firmware():
    samples, _ = recordings(120, TEST_SEED + 1)
    source = qir.load(HERE / "model.onnx", input_range=(-32768, 32767))
    program = qir.compile(source, calib=samples, target="cortex-m4")
    qir.save(program, BUILD / "keyword.c", target="cortex-m4")
    files = [HERE / "main.c", "keyword.c", "-Wl,--section-start=.vectors=0", "-o", "firmware.elf"]
    subprocess.run([*COMPILE.split(), *files], cwd=BUILD, check=True)


def synthesised():
    for word, samples in zip(WORDS, recordings(len(WORDS))[0], strict=True):
        with wave.open(str(path := BUILD / f"{word}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
        yield path


def main():
    BUILD.mkdir(parents=True, exist_ok=True)
    build_firmware()
    for path in sys.argv[1:] or synthesised():
        shutil.copyfile(path, BUILD / "word.wav")
        heard = subprocess.run(EMULATE.split(), cwd=BUILD, input="", capture_output=True, text=True)
        print(f"{path}: {(heard.stdout + heard.stderr).strip()}")


if __name__ == "__main__":
    main()
