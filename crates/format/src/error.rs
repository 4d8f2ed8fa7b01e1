//! One-line errors. A parser returns a [`Fault`], and whoever knows the file's path makes it an [`Error`].

use std::{fmt::Display, io, path::Path};

pub use lowbeam_error::{Error, Result};

/// What is wrong with a file and what to do about it, without the file's path.
#[derive(Debug)]
pub(crate) struct Fault(pub String);

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Fault(message.into())
    }

    /// A fault whose remedy is a fresh copy of the file.
    pub fn damage(cause: impl Display) -> Self {
        Fault(format!("{cause}; the file is damaged or incomplete, so download or convert it again"))
    }

    /// Puts the path first. Control characters are escaped, so that the message stays one line.
    pub fn in_file(self, path: &Path) -> Error {
        let mut line = String::new();
        for character in format!("{}: {}", path.display(), self.0).chars() {
            if character.is_control() {
                line.extend(character.escape_debug());
            } else {
                line.push(character);
            }
        }
        Error::new(line)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Fault(error.to_string())
    }
}

/// This words a failure to read. The writer words its own.
impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Fault(match error.kind() {
            io::ErrorKind::NotFound => "no such file or folder; check the path, or download the model again".into(),
            _ => format!("cannot be read: {error}"),
        })
    }
}

/// [`Fault::in_file`] for a result.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Fault>> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|fault| fault.into().in_file(path))
    }
}

/// Returns [`Fault::damage`] from the enclosing function, with a formatted cause.
macro_rules! damaged {
    ($($cause:tt)+) => {
        return Err($crate::Fault::damage(format!($($cause)+)))
    };
}

pub(crate) use {damaged, lowbeam_error::ensure};
