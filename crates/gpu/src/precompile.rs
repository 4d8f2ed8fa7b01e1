//! Compiles a model's kernels in the background, so that no step has to wait for them.
//!
//! Those of decoding one sequence are compiled while the weights load. If the plan
//! [asks for all](lowbeam_plan::Plan::with_precompiled_kernels), so are those of the largest bucket, and the others
//! follow while the model is in use. Meanwhile a step runs in the smallest bucket whose kernels are ready.

use crate::kernel::{Schedule, Spec};
use crate::load::{DeviceModel, cannot_start_thread};
use crate::lower::{StepAddresses, lower};
use crate::schedules::Schedules;
use crate::step::GraphKey;
use lowbeam_plan::{Capacity, Result};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// A compiler can take some hundreds of megabytes, which limits how many run at once.
const MAX_THREADS: usize = 16;
/// As much as a main thread has, since compiling a shader recurses deeply.
const STACK_BYTES: usize = 8 << 20;

type Kernel = (Spec, Schedule);

/// Dropping it abandons the kernels that have not begun, and waits for those that have.
pub struct Precompiler {
    deterministic: bool,
    queue: Arc<Queue>,
    threads: Vec<JoinHandle<()>>,
    /// The kernels that loading waits for.
    essential: Vec<Kernel>,
    /// The keys that may stand in for others, from the smallest to the largest.
    stand_ins: Vec<GraphKey>,
    /// The distinct kernels of those keys, and of the keys that steps have had.
    kernels: HashMap<GraphKey, Vec<Kernel>>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    /// It is notified whenever a kernel is finished.
    progress: Condvar,
}

#[derive(Default)]
struct State {
    /// The kernels that no thread has begun, in their order.
    waiting: VecDeque<Kernel>,
    /// Those, and the ones that are being compiled.
    unfinished: HashSet<Kernel>,
}

impl Precompiler {
    /// Starts the threads, which call `compile` for each kernel. That is to leave it where a step will find it. A
    /// kernel that fails is left to the step that needs it, which reports the failure.
    pub fn start(
        model: &DeviceModel,
        schedules: &Schedules,
        deterministic: bool,
        capacity: Capacity,
        compile: impl Fn(&Spec, &Schedule) + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut essential_keys = GraphKey::essential(model, capacity);
        let mut stand_ins = Vec::new();
        if model.plan.precompiles_kernels() {
            stand_ins = GraphKey::of_every_size(model, capacity, &schedules.target);
            stand_ins.extend(essential_keys.iter().cloned());
        } else {
            // Software compiles too slowly to do anything unasked.
            let is_software = schedules.target.wgsl_features().is_some_and(|features| features.emulated);
            essential_keys.truncate(if is_software { 0 } else { 1 });
        }
        // A key that cannot be lowered is left out.
        let with_kernels = |key: &GraphKey| Some((key.clone(), kernels_of(model, schedules, deterministic, key)?));
        let keys: HashSet<&GraphKey> = essential_keys.iter().chain(&stand_ins).collect();
        let kernels: HashMap<GraphKey, Vec<Kernel>> = keys.into_par_iter().filter_map(with_kernels).collect();
        stand_ins.retain(|key| kernels.contains_key(key));

        let of_keys = |keys: &[GraphKey]| keys.iter().filter_map(|key| kernels.get(key)).flatten().cloned().collect();
        let essential: Vec<Kernel> = of_keys(&essential_keys);
        let mut state = State::default();
        for kernel in [essential.clone(), of_keys(&stand_ins)].concat() {
            if state.unfinished.insert(kernel.clone()) {
                state.waiting.push_back(kernel);
            }
        }
        tracing::debug!("preparing {} kernels for {} buckets", state.waiting.len(), kernels.len());

        // One core is left to the steps.
        let thread_count = (rayon::current_num_threads() - 1).clamp(1, MAX_THREADS).min(state.waiting.len());
        let queue = Arc::new(Queue { state: Mutex::new(state), progress: Condvar::new() });
        let mut precompiler = Self { deterministic, queue, threads: Vec::new(), essential, stand_ins, kernels };
        let compile = Arc::new(compile);
        for _ in 0..thread_count {
            let queue = precompiler.queue.clone();
            let compile = compile.clone();
            let builder = thread::Builder::new().name("lowbeam-compile".into()).stack_size(STACK_BYTES);
            precompiler.threads.push(builder.spawn(move || queue.work(&*compile)).map_err(cannot_start_thread)?);
        }
        Ok(precompiler)
    }

    /// Waits for the kernels that a model needs to begin with.
    pub fn wait_for_essentials(&self) {
        let is_waiting = |state: &mut State| !state.has_finished(&self.essential);
        drop(self.queue.progress.wait_while(self.queue.state(), is_waiting));
        tracing::debug!("the first steps' kernels are ready");
    }

    /// The key with which to run a step now: its own, unless some of its kernels are still in the queue and another key
    /// can stand in. Those kernels are then the next to be compiled.
    pub fn ready_key(&mut self, key: GraphKey, model: &DeviceModel, schedules: &Schedules) -> GraphKey {
        if key.has_skills() || self.queue.state().unfinished.is_empty() {
            return key;
        }
        if !self.kernels.contains_key(&key) {
            let kernels = kernels_of(model, schedules, self.deterministic, &key).unwrap_or_default();
            self.kernels.insert(key.clone(), kernels);
        }
        let needed = &self.kernels[&key];
        let mut state = self.queue.state();
        if state.has_finished(needed) {
            return key;
        }
        state.waiting.make_contiguous().sort_by_cached_key(|kernel| !needed.contains(kernel));
        let mut ready = self.stand_ins.iter().filter(|stand_in| state.has_finished(&self.kernels[stand_in]));
        ready.find_map(|stand_in| key.within(stand_in)).unwrap_or(key)
    }
}

impl Drop for Precompiler {
    /// A compiler that ran on while the process exits could crash it.
    fn drop(&mut self) {
        self.queue.state().waiting.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Queue {
    /// A thread's loop.
    fn work(&self, compile: &impl Fn(&Spec, &Schedule)) {
        while let Some(kernel) = self.take_next() {
            // A panic must not leave anyone waiting for this kernel.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| compile(&kernel.0, &kernel.1)));
            let mut state = self.state();
            state.unfinished.remove(&kernel);
            if state.unfinished.is_empty() {
                tracing::debug!("no kernel is left to prepare");
            }
            self.progress.notify_all();
        }
    }

    fn take_next(&self) -> Option<Kernel> {
        self.state().waiting.pop_front()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn has_finished(&self, kernels: &[Kernel]) -> bool {
        !kernels.iter().any(|kernel| self.unfinished.contains(kernel))
    }
}

/// The distinct kernels of a key, or `None` if it cannot be lowered.
fn kernels_of(model: &DeviceModel, schedules: &Schedules, deterministic: bool, key: &GraphKey) -> Option<Vec<Kernel>> {
    let launches = lower(model, schedules, deterministic, key, StepAddresses::default()).ok()?.launches;
    let distinct: HashSet<Kernel> = launches.into_iter().map(|launch| (launch.spec, launch.schedule)).collect();
    Some(distinct.into_iter().collect())
}
