"""Pipeline parallelism: a model cut into stages, and schedules that keep their ranks busy."""

from hyper_parallel.pipeline.microbatches import Microbatches
from hyper_parallel.pipeline.plan import PipelinePlan
from hyper_parallel.pipeline.runner import PipelineError
from hyper_parallel.pipeline.schedules import (
    PipelineSchedule,
    PipelineScheduleMulti,
    PipelineScheduleSingle,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
    ScheduleZeroBubble,
    get_schedule_class,
)
from hyper_parallel.pipeline.stage import PipelineStage

__all__ = [
    "Microbatches",
    "PipelineError",
    "PipelinePlan",
    "PipelineSchedule",
    "PipelineScheduleMulti",
    "PipelineScheduleSingle",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "ScheduleZeroBubble",
    "get_schedule_class",
]
