//! Bounding the work and the stack that a template's values take.
//!
//! MiniJinja's fuel counts instructions, but one instruction may compare, print or drop a value of any size, and does
//! so by recursion. So `source` passes each value that gets a name through one of the two functions here.

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind},
};

use super::invalid;
use crate::template::MAX_DEPTH;

/// Making or searching this much text costs one unit of fuel.
pub(super) const BYTES_PER_FUEL: u64 = 64;

/// The name of [`checked`] in a template.
pub(super) const CHECKED_FUNCTION: &str = "_lowbeam_checked";
/// The name of [`copied`] in a template.
pub(super) const COPIED_FUNCTION: &str = "_lowbeam_copied";

pub(super) fn pay_for_bytes(state: &State, bytes: u64) -> Result<(), Error> {
    state.consume_fuel(bytes / BYTES_PER_FUEL)
}

pub(super) fn check_depth(depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value nests over {MAX_DEPTH} levels deep")));
    }
    Ok(())
}

/// Returns the value itself, once its depth is checked and its size paid for.
pub(super) fn checked(state: &State, value: &Value) -> Result<Value, Error> {
    copied(state, value)?;
    Ok(value.clone())
}

/// Like [`checked`], but returns a copy made of plain lists and maps, for an attribute of a namespace.
///
/// Only a namespace carries values from one iteration of a loop to the next. If it holds copies, it can form neither a
/// cycle nor an ever longer chain of lazy views.
pub(super) fn copied(state: &State, value: &Value) -> Result<Value, Error> {
    deep_copy(state, value, 0)
}

fn deep_copy(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    state.consume_fuel(1)?;
    check_depth(depth)?;
    let copy = |inner: &Value| deep_copy(state, inner, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| copy(&item)).collect::<Result<Vec<_>, _>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let mut pairs = Vec::new();
            for key in value.try_iter()? {
                pairs.push((copy(&key)?, copy(&value.get_item(&key)?)?));
            }
            Ok(Value::from_pairs(pairs))
        }
        _ => Ok(value.clone()),
    }
}
