//! Models in several files, named `{stem}-00001-of-00003.{extension}`. Messages call a shard a "part".

use crate::{Fault, InFile, Result, ensure};
use std::path::{Path, PathBuf};

/// The digits of each number in a shard's name. They limit a set to 99,999 files.
const DIGITS: usize = 5;

/// Which of its set's files a shard is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ShardPosition {
    /// This counts from 1.
    pub number: u64,
    pub count: u64,
}

impl ShardPosition {
    /// The position of a file that holds a whole model.
    pub const ONLY: Self = Self { number: 1, count: 1 };

    pub fn is_first(self) -> bool {
        self.number == 1
    }

    /// Checks the position that a file records for itself against the one that it was opened for.
    pub fn check_is(self, expected: Self) -> Result<(), Fault> {
        ensure!(
            self == expected,
            "this file says that it is part {} of {}, not part {} of {}; download the parts again",
            self.number,
            self.count,
            expected.number,
            expected.count
        );
        Ok(())
    }

    /// What comes between the stem and the extension of the file's name.
    fn suffix(self) -> String {
        format!("-{:0DIGITS$}-of-{:0DIGITS$}", self.number, self.count)
    }
}

/// The name of a shard's file, taken apart.
pub(crate) struct ShardName<'a> {
    stem: &'a str,
    pub position: ShardPosition,
    extension: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn parse(file_name: &'a str) -> Option<Self> {
        let (rest, extension) = file_name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parse_digits = |digits: &str| digits.parse().ok().filter(|_| digits.len() == DIGITS);
        let position = ShardPosition { number: parse_digits(number)?, count: parse_digits(count)? };
        (1..=position.count).contains(&position.number).then_some(Self { stem, position, extension })
    }

    pub fn of_path(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }

    pub fn is_in_same_set(&self, other: &ShardName) -> bool {
        self.stem == other.stem && self.position.count == other.position.count && self.extension == other.extension
    }
}

/// Every file of the set in which `path` has this position, in order. Fails if one is missing.
pub(crate) fn all_paths(path: &Path, position: ShardPosition) -> Result<Vec<PathBuf>> {
    if position == ShardPosition::ONLY {
        return Ok(vec![path.into()]);
    }
    let ShardPosition { number, count } = position;
    let Some(name) = ShardName::of_path(path).filter(|name| name.position == position) else {
        let message = format!(
            "this file is part {number} of {count}, so its name must end in {} before the extension; rename it",
            position.suffix()
        );
        return Err(Fault(message).in_file(path));
    };
    let path_of = |number| {
        let suffix = ShardPosition { number, count }.suffix();
        path.with_file_name(format!("{}{suffix}.{}", name.stem, name.extension))
    };
    let paths: Vec<PathBuf> = (1..=count).map(path_of).collect();
    check_all_exist(&paths)?;
    Ok(paths)
}

/// Pairs each file of a whole set with its position.
pub(crate) fn with_positions(paths: &[PathBuf]) -> impl Iterator<Item = (ShardPosition, &Path)> {
    let count = paths.len() as u64;
    (1..).zip(paths).map(move |(number, path)| (ShardPosition { number, count }, path.as_path()))
}

pub(crate) fn check_all_exist(paths: &[PathBuf]) -> Result<()> {
    for (ShardPosition { number, count }, path) in with_positions(paths) {
        if !path.try_exists().in_file(path)? {
            let message = format!("part {number} of {count} is missing; download it into the same folder");
            return Err(Fault(message).in_file(path));
        }
    }
    Ok(())
}
