//! Models in several files, named `{stem}-00001-of-00003.{extension}`.

use crate::{Fault, InFile, Result, ensure};
use std::path::{Path, PathBuf};

/// A file's place in its set, counted from 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Place {
    pub no: u64,
    pub count: u64,
}

impl Place {
    pub const ALONE: Place = Place { no: 1, count: 1 };

    /// The place that a file's name gives it.
    pub fn of(path: &Path) -> Option<Place> {
        split_name(path).map(|(_, place, _)| place)
    }

    /// Checks the place that a file records for itself against the one it was opened for.
    pub fn check(self, index: usize, count: usize) -> Result<(), Fault> {
        ensure!(
            self == Place { no: index as u64 + 1, count: count as u64 },
            "this file says that it is part {} of {}, not part {} of {count}; download the parts again",
            self.no,
            self.count,
            index + 1
        );
        Ok(())
    }
}

/// The stem, the place and the extension. Five digits limit a set to 99,999 files.
fn split_name(path: &Path) -> Option<(&str, Place, &str)> {
    let (rest, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, no) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    let place = Place { no: number(no)?, count: number(count)? };
    (1..=place.count).contains(&place.no).then_some((stem, place, extension))
}

/// Every file of the set in which `path` has this place.
pub(crate) fn siblings(path: &Path, place: Place) -> Result<Vec<PathBuf>> {
    let Place { no, count } = place;
    if place == Place::ALONE {
        return Ok(vec![path.into()]);
    }
    let Some((stem, _, extension)) = split_name(path).filter(|name| name.1 == place) else {
        let advice = format!("so its name must end in -{no:05}-of-{count:05} before the extension; rename it");
        return Err(Fault(format!("this file is part {no} of {count}, {advice}")).at(path));
    };
    let paths = (1..=count).map(|no| path.with_file_name(format!("{stem}-{no:05}-of-{count:05}.{extension}")));
    all_present(paths.collect())
}

pub(crate) fn all_present(paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    for (i, path) in paths.iter().enumerate() {
        if !path.try_exists().in_file(path)? {
            let message = format!("part {} of {} is missing; download it into the same folder", i + 1, paths.len());
            return Err(Fault(message).at(path));
        }
    }
    Ok(paths)
}
