//! The error type of the kernel API, whose kind tells a wrong kernel from a limited or failing device.

use std::fmt;

/// The result of everything here that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. It displays as one line that names the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The kernel's source, its parameters or its trial are wrong on every platform.
    Invalid,
    /// The platform lacks a feature that the kernel needs, or the kernel is past one of its limits.
    Unsupported,
    /// The kernel's results are not those of its oracle.
    Disagrees,
    /// The device is missing, or failed.
    Device,
}

impl Error {
    /// For implementations of [`Runner`](crate::Runner). The message is joined into one line.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().split_whitespace().collect::<Vec<_>>().join(" ") }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
