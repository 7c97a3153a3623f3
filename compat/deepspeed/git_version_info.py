"""`deepspeed.git_version_info`."""

from deepspeed import git_branch, git_hash, version

__all__ = ["git_branch", "git_hash", "version"]
