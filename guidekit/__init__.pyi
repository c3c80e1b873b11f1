# The public API. `__init__.py` reads this list, and loads each name on first use.
from .benchmark.bench import bench as bench
from .data.labelling import label as label
from .data.preparing import prepare as prepare
from .diffusion.continuous.update import Level as Level
from .diffusion.continuous.update import Move as Move
from .diffusion.prediction import Prediction as Prediction
from .evaluation.comparison import compare as compare
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.measure import Judged as Judged
from .evaluation.measure import Measure as Measure
from .models.classifier import load_classifier as load_classifier
from .models.folder import load_model as load_model
from .models.judge import load_judge as load_judge
from .models.language import load_language_model as load_language_model
from .models.model import Model as Model
from .plugin.base import Guidance as Guidance
from .plugin.base import Metric as Metric
from .plugin.base import Schedule as Schedule
from .plugin.options import option as option
from .plugin.registry import list_plugins as list_plugins
from .plugin.scaffold import new_plugin as new_plugin
from .sampling.run import Run as Run
from .sampling.sample import sample as sample
from .sampling.step import Branch as Branch
from .sampling.step import Step as Step
from .sampling.stream import Sample as Sample
from .support.errors import GuidekitError as GuidekitError
from .training.classifier import train_classifier as train_classifier
from .training.judge import train_judge as train_judge
from .training.train import train as train

__version__: str
