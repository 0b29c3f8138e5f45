"""Each kind of package is built as far as its tools allow, and its example is run."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import qir
from qir.cli import main
from qir.errors import OutputError
from qir_backends.c.cortex_m.emulator import GCC
from tests.c.stateful import cell
from tests.cortex_m.firmware import LINK, MACHINE, QEMU, VECTORS

# The commands that the packages use, as Zephyr's and ESP-IDF's manuals describe them.
ZEPHYR = """
project(kernel C)
add_executable(app)
macro(zephyr_library_named name)
  set(current ${name})
  add_library(${name} STATIC)
  target_link_libraries(app PRIVATE ${name})
endmacro()
macro(zephyr_library_sources)
  target_sources(${current} PRIVATE ${ARGN})
endmacro()
macro(zephyr_include_directories)
  target_include_directories(${current} PUBLIC ${ARGN})
endmacro()
add_subdirectory(${ZEPHYR_EXTRA_MODULES} module)
"""
IDF = """
function(idf_component_register)
  cmake_parse_arguments(own "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
  target_sources(app PRIVATE ${own_SRCS})
  target_include_directories(app PRIVATE ${own_INCLUDE_DIRS})
endfunction()
macro(project name)
  _project(${name} C)
  add_executable(app)
  target_compile_definitions(app PRIVATE app_main=main)
  add_subdirectory(main)
  add_subdirectory(${EXTRA_COMPONENT_DIRS} component)
endmacro()
"""


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {', '.join(tools)}")


def package(folder, kind, target=None):
    """Writes one, and returns the elements that its example must print."""
    graph = cell(0)
    qir.save(graph, folder / "net", format=f"c(package={kind})", target=target)
    return qir.build(graph)(np.zeros(5)).astype(int).tolist()


def run(*command, check=True):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert not (check and done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


def cmake(source, build, *definitions):
    run("cmake", "-S", source, "-B", build, *(f"-D{x}" for x in definitions))
    run("cmake", "--build", build)


@needs("cmake")
def test_cmake_for_a_cortex_m4(arm_tools, tmp_path):
    wanted = package(tmp_path, "cmake", "cortex-m4")
    (tmp_path / "vectors.c").write_text(VECTORS)
    cmake(
        tmp_path / "net",
        tmp_path / "build",
        "CMAKE_SYSTEM_NAME=Generic",
        f"CMAKE_C_COMPILER={GCC}",
        f"CMAKE_C_FLAGS={' '.join(MACHINE)} -O2 -Wall -Wextra -Wconversion -Werror",
        f"CMAKE_EXE_LINKER_FLAGS={' '.join(LINK)} {tmp_path / 'vectors.c'}",
    )
    printed = run(*QEMU, "-serial", "none", "-kernel", tmp_path / "build" / "net_example")
    assert list(map(int, re.findall(r"(?m)^-?\d+$", printed))) == wanted


@needs("arduino-builder", "simavr")
def test_arduino_for_a_mega(tmp_path):
    (libraries := tmp_path / "libraries").mkdir()
    (build := tmp_path / "build").mkdir()
    wanted, sketch = package(libraries, "arduino"), libraries / "net/examples/Run/Run.ino"
    # Sleeping with interrupts off ends the simulation.
    stop = 'void loop() { Serial.flush(); __asm__("cli\\nsleep"); }'
    sketch.write_text(sketch.read_text().replace("void loop() {}", stop))
    folders = "-hardware", "/usr/share/arduino/hardware", "-hardware", "/usr/share/arduino-builder"
    folders += "-tools", "/usr/bin", "-libraries", libraries, "-build-path", build
    # Debian's Arduino core needs this macro, which its avr-gcc defines only for C.
    fix = "-prefs=compiler.cpp.extra_flags=-DDECIMAL_DIG=9"
    run("arduino-builder", *folders, fix, "-fqbn", "arduino:avr:mega:cpu=atmega2560", sketch)
    printed = run("simavr", "-m", "atmega2560", "-f", "16000000", build / "Run.ino.elf")
    assert list(map(int, re.findall(r"m(-?\d+)\.\.", printed))) == wanted


def test_platformio_has_the_sketch_and_a_manifest(tmp_path):
    package(tmp_path, "platformio")
    manifest = json.loads((tmp_path / "net/library.json").read_text())
    assert (manifest["name"], manifest["version"]) == ("net", "1.0.0")
    assert (tmp_path / "net/src" / manifest["headers"]).is_file()
    assert "net_invoke" in (tmp_path / "net/examples/Run/Run.ino").read_text()


@needs("cmake")
@pytest.mark.parametrize(
    ("kind", "example", "variable", "path", "text"),
    [
        ("zephyr", "samples/run", "ZEPHYR_BASE", "ZephyrConfig.cmake", ZEPHYR),
        ("esp-idf", "examples/run", "IDF_PATH", "tools/cmake/project.cmake", IDF),
    ],
    ids=["zephyr", "esp-idf"],
)
def test_with_stand_ins_for_a_framework(tmp_path, monkeypatch, kind, example, variable, path, text):
    wanted = package(tmp_path, kind)
    (stand_in := tmp_path / "framework" / path).parent.mkdir(parents=True)
    stand_in.write_text(text)
    monkeypatch.setenv(variable, str(tmp_path / "framework"))
    cmake(tmp_path / "net" / example, tmp_path / "build")
    assert list(map(int, run(tmp_path / "build/app", check=False).split())) == wanted


def test_a_package_replaces_only_what_qir_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qir.save(cell(0), "model.qir")
    command = ["compile", "model.qir", "-p", "", "--format", "c(package=cmake)", "-o"]
    assert not main([*command, "net"])
    Path("net/notes.txt").write_text("mine")
    assert not main([*command, "net"])
    assert Path("net/notes.txt").read_text() == "mine"

    Path("CMakeLists.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for folder in (".", "model.qir", "no/such"):
        assert main([*command, folder]) == 2
    with pytest.raises(OutputError, match="did not write"):
        qir.save(cell(0), tmp_path, format="c(package=zephyr)")
    assert (sorted(tmp_path.rglob("*")), Path("CMakeLists.txt").read_text()) == (before, "mine")
