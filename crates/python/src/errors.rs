//! Turns errors into the exceptions of `lowbeam.errors`.

use lowbeam::ErrorKind;
use pyo3::prelude::*;

/// An exception of the class that is named after the kind: `ErrorKind::Busy` gives a `BusyError`.
pub fn exception(kind: ErrorKind, message: impl ToString) -> PyErr {
    Python::attach(|py| {
        let arguments = (format!("{kind:?}"), message.to_string());
        match py.import("lowbeam.errors").and_then(|errors| errors.call_method1("_make", arguments)) {
            Ok(exception) => PyErr::from_value(exception),
            Err(failure) => failure,
        }
    })
}

pub fn to_exception(error: lowbeam::Error) -> PyErr {
    exception(error.kind(), error)
}
