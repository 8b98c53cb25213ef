"""Pipeline parallelism: a model cut into stages, and schedules that keep their ranks busy."""

from hyper_parallel.pipeline.microbatches import Microbatches
from hyper_parallel.pipeline.plan import PipelinePlan
from hyper_parallel.pipeline.runner import PipelineError
from hyper_parallel.pipeline.schedules import (
    PipelineSchedule,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleZeroBubble,
)
from hyper_parallel.pipeline.stage import PipelineStage

__all__ = [
    "Microbatches",
    "PipelineError",
    "PipelinePlan",
    "PipelineSchedule",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleZeroBubble",
]
