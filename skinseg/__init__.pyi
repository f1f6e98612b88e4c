from .core.faces import Face as Face
from .core.measurements import Measurements as Measurements
from .core.options import Box as Box
from .core.result import Segmentation as Segmentation
from .evaluation.comparison import evaluate as evaluate
from .evaluation.results import Evaluation as Evaluation
from .evaluation.results import Rates as Rates
from .evaluation.results import Scores as Scores
from .exceptions import SkinsegError as SkinsegError
from .experiment.runner import run as run
from .inference.api import VideoFrame as VideoFrame
from .inference.api import segment_frames as segment_frames
from .inference.api import segment_video as segment_video
from .io.image.measuring import measure as measure
from .io.image.reader import read_image as read_image
from .models.custom import OwnKind as OwnKind
from .models.loading import load_model as load_model
from .models.model import Model as Model

__version__: str
