"""Data preparation for every entry point: reading, encoding, scaling and splitting the rows."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.preparation._arrays import (
        build_training_arrays,
        encode_chunk,
        scale_targets,
        visit_encoded_chunks,
    )
    from mlprune.preparation._background import attach_background
    from mlprune.preparation._calibration import balance_rates, calibrate_quantiles
    from mlprune.preparation._dataset import PreparedDataset
    from mlprune.preparation._dependence import (
        SampleDependence,
        find_date_columns,
        find_datetime_columns,
    )
    from mlprune.preparation._feature_expansion import expand_features
    from mlprune.preparation._prepare import PreparedData, prepare_data
    from mlprune.preparation._raw_data import RawData
    from mlprune.preparation._splitter import Split, Splitter, is_custom_cv
    from mlprune.preparation._stream_arrays import append_stream_rows
    from mlprune.preparation._validation_data import (
        append_validation_data,
        encode_validation_data,
        unpack_validation_data,
    )
else:
    export_lazily(globals())
