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
    field_validator,
)

from ..scheduling.catalog import DEFAULT_SCHEDULER, check_objective, check_scheduler_name
from ..scheduling.quotas import ApiLimit, Rate
from ..settings_files import load_settings, validate
from ..units import parse_cores, parse_duration, parse_rate, parse_size


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, le=2**31)]


class ApiConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    concurrency: Count | None = None
    rate: Annotated[Rate, PlainValidator(parse_rate)] | None = None

    def limit(self) -> ApiLimit:
        return ApiLimit(self.concurrency, self.rate)


class PoolConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Annotated[Literal[1], BeforeValidator(lambda given: 1 if given == "1" else given)] = 1
    cpus: Annotated[Count, Field(le=65536)] | None = None
    cpuset: Annotated[tuple[int, ...], BeforeValidator(parse_cores)] | None = None
    memory: Annotated[int, BeforeValidator(parse_size), Field(gt=0)] | None = None
    gpus: tuple[Annotated[int, Field(ge=0)], ...] = ()
    apis: dict[str, ApiConfig] = {}
    scheduler: Annotated[str, AfterValidator(check_scheduler_name)] = DEFAULT_SCHEDULER
    objective: Annotated[str, AfterValidator(check_objective)] = "act"
    max_wait: Annotated[float, PlainValidator(parse_duration)] | None = None
    max_starts: Count | None = None
    image_budget: Annotated[int, BeforeValidator(parse_size)] = 50 * 2**30

    @field_validator("gpus", mode="before")
    @classmethod
    def _count_or_devices(cls, value: object) -> object:
        if isinstance(count := _not_a_flag(value), int):
            if not 0 <= count <= 1024:
                raise ValueError(f"expected a count of GPUs or a list of devices, not {count}")
            return tuple(range(count))
        return value

    @field_validator("gpus")
    @classmethod
    def _each_once(cls, devices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(devices)))

    @classmethod
    def from_arguments(cls, **arguments: object) -> "PoolConfig":
        given = {name: value for name, value in arguments.items() if value is not None}
        return validate(cls, given, lambda _: "Pool")

    @classmethod
    def from_file(cls, path: Path) -> "PoolConfig":
        return load_settings(cls, path)
