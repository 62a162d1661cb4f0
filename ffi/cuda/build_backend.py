"""The project's build back end: scikit-build-core, which also asks for nvcc if the host needs one.

A build cannot see which extras were chosen, so it goes by JAX_EMBAG_CUDA and by the host.
"""

import os
import re
import sys

import build_host
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (pip looks for all of its hooks in this module)

Settings = dict[str, str | list[str]] | None


def _cmake_option(name: str, settings: Settings) -> str | None:
    """A CMake option's value, if pip's `--config-settings` or the environment sets it."""
    given = [os.environ.get("SKBUILD_CMAKE_DEFINE", ""), os.environ.get("SKBUILD_CMAKE_ARGS", "")]
    given += [f"{key}={value}" for key, value in (settings or {}).items()]
    given.append(os.environ.get("CMAKE_ARGS", ""))
    values = re.findall(rf"{name}(?::\w+)?=([^\s;']+)", " ".join(given))
    return values[-1] if values else None


def _compiler_requirements(settings: Settings) -> list[str]:
    option = _cmake_option("JAX_EMBAG_CUDA", settings) or os.environ.get("JAX_EMBAG_CUDA", "AUTO")
    wanted = option.upper() == "ON" or (option.upper() == "AUTO" and build_host.load_driver())
    named = _cmake_option("CMAKE_CUDA_COMPILER", settings) or os.environ.get("CUDACXX")
    if sys.platform == "linux" and wanted and not named and not build_host.system_nvcc():
        return [build_host.toolkit_requirement()]
    return []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_wheel(config_settings)
    return usual + _compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _compiler_requirements(config_settings)
