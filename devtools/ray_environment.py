"""The environment in which tests and benchmarks start a Ray cluster."""

from pathlib import Path


def create_ray_environment(directory):
    """Returns the variables that keep Ray on loopback. Set them before importing Ray.

    A head node queries cloud metadata addresses unless ~/ray_bootstrap_config.yaml exists, so HOME
    becomes a subdirectory of `directory` that holds this file.
    """
    home_directory = Path(directory, "ray-home").absolute()
    home_directory.mkdir(exist_ok=True)
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
