//! The reference back end: the unfused plan in plain f32, written to be read. It defines what each op means, and every
//! other back end is tested against it.
//!
//! `forward` runs the ops in order, and the files beside it hold their mathematics.

mod attention;
mod executor;
mod forward;
mod indexer;
mod math;
mod matmul;
mod recurrent;
mod streams;

pub use math::normalize;

use crate::{Backend, Capacity, Executor, Plan, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn describe(&self) -> String {
        "reference (scalar f32)".into()
    }

    fn preferred_rows(&self) -> usize {
        512
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        Ok(Box::new(executor::Interpreter::new(plan, capacity)?))
    }
}
