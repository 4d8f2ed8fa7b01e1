//! How a back end tells which of a plan's matrices it has loaded.

use crate::{Plan, WeightId};
use std::{fmt, sync::Arc};

#[derive(Clone)]
pub(crate) struct LoadObserver(Arc<dyn Fn(WeightId) + Send + Sync>);

impl fmt::Debug for LoadObserver {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("LoadObserver")
    }
}

impl Plan {
    /// Has `observe` called with each matrix that a back end loads. One that several devices hold comes several times.
    pub fn with_load_observer(mut self, observe: impl Fn(WeightId) + Send + Sync + 'static) -> Plan {
        self.options.load_observer = Some(LoadObserver(Arc::new(observe)));
        self
    }

    /// A back end calls this once a matrix is ready on its device.
    pub fn report_loaded(&self, weight: WeightId) {
        if let Some(LoadObserver(observe)) = &self.options.load_observer {
            observe(weight);
        }
    }
}
