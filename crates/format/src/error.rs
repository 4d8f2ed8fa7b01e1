//! One-line errors. A parser returns a [`Fault`], and whoever knows the file's path makes it an [`Error`].

use std::{fmt::Display, io, path::Path};

pub use lowbeam_error::{Error, Result};

/// A cause and its remedy.
#[derive(Debug)]
pub(crate) struct Fault(pub String);

impl Fault {
    pub fn damage(cause: impl Display) -> Self {
        Fault(format!("{cause}; the file is damaged or incomplete, so download or convert it again"))
    }

    pub fn at(self, path: &Path) -> Error {
        let mut line = String::new();
        for c in format!("{}: {}", path.display(), self.0).chars() {
            if c.is_control() { line.extend(c.escape_debug()) } else { line.push(c) }
        }
        Error::new(line)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Fault(error.to_string())
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Fault(match error.kind() {
            io::ErrorKind::NotFound => "no such file or folder; check the path, or download the model again".into(),
            _ => format!("cannot be read: {error}"),
        })
    }
}

pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Fault>> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|fault| fault.into().at(path))
    }
}

/// Returns a fault whose remedy is a fresh copy of the file.
macro_rules! damaged {
    ($($cause:tt)+) => {
        return Err($crate::Fault::damage(format!($($cause)+)))
    };
}

pub(crate) use {damaged, lowbeam_error::ensure};
