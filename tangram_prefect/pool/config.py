"""A pool's settings, from keyword arguments or a YAML file."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ..managers.gpu.config import ServiceConfig
from ..scheduling.catalog import DEFAULT_SCHEDULER, check_objective, check_scheduler_name
from ..scheduling.quotas import ApiLimit, Rate
from ..settings_files import load_settings, validate
from ..units import parse_cores, parse_duration, parse_rate, parse_size


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, le=2**31)]


def _parse_rates(value: object) -> tuple[Rate, ...]:
    if value is None:
        return ()
    return tuple(map(parse_rate, value if isinstance(value, list | tuple) else [value]))


Rates = Annotated[tuple[Rate, ...], PlainValidator(_parse_rates)]


class ApiConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    concurrency: Count | None = None
    concurrent_units: Count | None = None
    rate: Rates = ()
    requests: Rates = ()
    tokens: Rates = ()
    quota: Rates = ()

    def limit(self) -> ApiLimit:
        rates = self.rate + self.quota
        return ApiLimit(self.concurrency, rates, self.requests, self.concurrent_units, self.tokens)


_DEVICE_LIST = TypeAdapter(tuple[Annotated[int, Field(ge=0)], ...])


def _parse_gpus(value: object) -> tuple[int, ...] | Literal["all"]:
    if value == "all":
        return "all"
    if isinstance(count := _not_a_flag(value), int) and 0 <= count <= 1024:
        return tuple(range(count))
    try:
        return tuple(sorted(set(_DEVICE_LIST.validate_python(value))))
    except ValidationError:
        raise ValueError(
            f"expected a count of GPUs, a list of devices or all, not {value!r:.80}"
        ) from None


class PoolConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Annotated[Literal[1], BeforeValidator(lambda given: 1 if given == "1" else given)] = 1
    cpus: Annotated[Count, Field(le=65536)] | None = None
    cpuset: Annotated[tuple[int, ...], BeforeValidator(parse_cores)] | None = None
    memory: Annotated[int, BeforeValidator(parse_size), Field(gt=0)] | None = None
    gpus: Annotated[tuple[int, ...] | Literal["all"], PlainValidator(_parse_gpus)] = ()
    device_type: Literal["cuda", "cpu"] = "cuda"
    device_memory: Annotated[int, BeforeValidator(parse_size), Field(gt=0)] | None = None
    services: dict[str, ServiceConfig] = {}
    apis: dict[str, ApiConfig] = {}
    scheduler: Annotated[str, AfterValidator(check_scheduler_name)] = DEFAULT_SCHEDULER
    objective: Annotated[str, AfterValidator(check_objective)] = "act"
    max_wait: Annotated[float, PlainValidator(parse_duration)] | None = None
    max_starts: Count | None = None
    image_budget: Annotated[int, BeforeValidator(parse_size)] = 50 * 2**30

    @field_validator("services")
    @classmethod
    def _have_devices(
        cls, services: dict[str, ServiceConfig], info: ValidationInfo
    ) -> dict[str, ServiceConfig]:
        gpus, on_cpu = info.data.get("gpus"), info.data.get("device_type") == "cpu"
        if services and not gpus:
            raise ValueError("they need devices to run on; set gpus")
        if services and on_cpu and (gpus == "all" or not info.data.get("device_memory")):
            raise ValueError("cpu devices need a count in gpus, and a budget in device_memory")
        return services

    @classmethod
    def from_arguments(cls, **arguments: object) -> "PoolConfig":
        given = {name: value for name, value in arguments.items() if value is not None}
        return validate(cls, given, lambda _: "Pool")

    @classmethod
    def from_file(cls, path: Path) -> "PoolConfig":
        return load_settings(cls, path)
