"""`deepspeed.runtime.data_pipeline.curriculum_scheduler`."""

from dsbackend.helpers.curriculum import CurriculumScheduler

__all__ = ["CurriculumScheduler"]
