"""The options of sessions and of runs. Most steer ONNX Runtime's interpreter, and here are only kept."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NoReturn

from tilecast.onnxruntime.errors import unavailable

seed: int | None = None  # For the sessions that are made from now on.


def set_seed(value: int) -> None:
    global seed
    seed = value


class _Choice(IntEnum):
    __str__ = Enum.__str__


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self.entries:
            raise RuntimeError(f"no configuration entry has the key '{key}'")
        return self.entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    dims: dict[str, int] = field(default_factory=dict)

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self.dims[name] = extent

    def has_providers(self) -> bool:
        return False

    def add_free_dimension_override_by_denotation(self, *args: Any) -> NoReturn:
        raise unavailable("add_free_dimension_override_by_denotation", "override the dimension by its name")

    def register_custom_ops_library(self, *args: Any) -> NoReturn:
        raise unavailable("register_custom_ops_library", "spell the ops as functions of the model")

    def add_initializer(self, *args: Any) -> NoReturn:
        raise unavailable("add_initializer", "store the tensor in the model, or feed it as an input")

    def add_external_initializers(self, *args: Any) -> NoReturn:
        raise unavailable("add_external_initializers", "pass the model's path, with its data beside it")

    def add_external_initializers_from_files_in_memory(self, *args: Any) -> NoReturn:
        raise unavailable("add_external_initializers_from_files_in_memory", "pass the model's path")


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, *args: Any) -> NoReturn:
        raise unavailable("add_active_adapter", "feed the adapter's weights as inputs")
