"""From video files to the tensors that a model takes."""

from tsm.data.batch import BatchTransform, collate
from tsm.data.dataset import VideoDataset
from tsm.video.readers import open_video

__all__ = ["BatchTransform", "VideoDataset", "collate", "open_video"]
