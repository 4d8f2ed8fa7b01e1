//! The engine's loop, which joins the scheduler, the KV cache manager, the model runner and the drafters.

use crate::{
    Client, Drafting, Error, Layout, Limits, Request, Result, Totals, Usage,
    kv_cache::KvCacheManager,
    resources::Resources,
    runner::{ModelRunner, SubmittedStep},
    scheduler::Scheduler,
    skills::SkillSlots,
};
use lowbeam_plan::{Backend, Capacity, Executor, Plan, Skill};
use std::sync::Arc;

/// A device that has refused memory is asked again after this many steps.
const STEPS_BETWEEN_ALLOCATION_RETRIES: u64 = 256;

/// Runs any number of requests on one compiled plan.
pub struct Engine {
    scheduler: Scheduler,
    runner: ModelRunner,
    /// The device, the KV cache manager, the skills and the drafters.
    resources: Resources,
    /// As much of the executor's capacity as the memory holds.
    capacity: Capacity,
}

impl Engine {
    /// Compiles the plan, which loads its weights.
    pub fn new(backend: &dyn Backend, plan: &Plan, limits: Limits) -> lowbeam_plan::Result<Self> {
        let layout = Layout::of(plan);
        let executor = backend.compile(plan, layout.capacity(limits))?;
        Ok(Self::with_executor(executor, layout, limits))
    }

    /// Takes an executor that was compiled for `layout.capacity(asked)`.
    pub fn with_executor(executor: Box<dyn Executor>, layout: Layout, asked: Limits) -> Self {
        Self::with_drafting(executor, layout, asked, Drafting::default())
    }

    /// Like [`with_executor`](Self::with_executor), with speculative decoding.
    pub fn with_drafting(executor: Box<dyn Executor>, layout: Layout, asked: Limits, mut drafting: Drafting) -> Self {
        let mut memory = executor.cache_memory();
        if let Some(model) = drafting.model_mut() {
            // A draft model's KV cache grows with the model's, and so adds to what each page and slot costs.
            let draft_memory = model.cache_memory();
            memory.page += draft_memory.page;
            memory.slot += draft_memory.slot;
        }
        let limits = layout.fit(asked, memory);
        let capacity = layout.capacity(limits);
        if layout.full_attention
            && let Some(model) = drafting.model_mut()
        {
            model.limit_pages(capacity.pages);
        }
        Self {
            scheduler: Scheduler::new(layout, capacity, limits),
            runner: ModelRunner::new(layout),
            resources: Resources {
                device: executor,
                cache: KvCacheManager::new(layout, capacity, asked.max_prefixes()),
                skills: SkillSlots::new(asked.room_for_skills(memory)),
                drafting,
                memory,
            },
            capacity,
        }
    }

    /// The room that the engine uses, which may be less than was asked for.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The number of sequence slots: the most sequences that run at once. It may be less than was asked for.
    pub fn sequence_slots(&self) -> usize {
        self.scheduler.sequence_slots()
    }

    /// Runs until there is nothing to do, and then lends the device, to measure or profile it.
    pub fn executor(&mut self) -> &mut dyn Executor {
        while self.step() {}
        self.resources.device.as_mut()
    }

    pub fn usage(&self) -> Usage {
        let running = self.scheduler.running();
        let pools = self.resources.cache.pools();
        let scheduled = self.scheduler.counters();
        let ran = self.runner.counters();
        Usage {
            running: running.len(),
            waiting: self.scheduler.waiting().len(),
            pinned_pages: self.resources.cache.pinned_pages(),
            pages: pools.pages.used(),
            window_pages: pools.window_pages.used(),
            slots: pools.state_slots.used(),
            pinned_window_pages: running.iter().map(|sequence| sequence.blocks.window.live_pages().len()).sum(),
            skills: self.resources.skills.len(),
            skill_loads: self.resources.skills.loads(),
            totals: Totals {
                steps: ran.steps,
                rows: ran.rows,
                prompt_tokens: scheduled.prompt_tokens,
                cached_tokens: scheduled.cached_tokens,
                generated_tokens: ran.generated_tokens,
                preemptions: scheduled.preemptions,
                drafted_tokens: ran.drafted_tokens,
                accepted_tokens: ran.accepted_tokens,
            },
        }
    }

    /// Empties the prefix cache.
    pub fn forget(&mut self) {
        self.resources.cache.clear_prefixes();
    }

    /// Puts a skill on the device now, unless those in use leave no room for it.
    pub fn load_skill(&mut self, skill: &Arc<Skill>) -> Result<()> {
        self.resources.load_skill(skill, self.scheduler.running())?;
        Ok(())
    }

    /// Queues a request. One that fails its [check](Request::check), or whose images do not fit, ends at once.
    pub fn add(&mut self, request: Request, client: Box<dyn Client>) {
        let layout = self.resources.cache.layout();
        let checked = request.check(self.capacity.context, layout.vocabulary);
        match checked.and_then(|()| request.check_images(layout, self.capacity)) {
            Ok(()) => self.scheduler.add(request, client),
            Err(error) => client.end(Err(error)),
        }
    }

    /// Schedules and runs one step, and says whether there was anything to do.
    ///
    /// If the device samples, the step usually stays in flight, and the next call hands out its tokens after it has
    /// submitted the next step. So the device does not wait for the host.
    ///
    /// Logits that are not finite fail their own request alone. A failure of the device fails all that are running.
    pub fn step(&mut self) -> bool {
        if self.runner.counters().steps.is_multiple_of(STEPS_BETWEEN_ALLOCATION_RETRIES) {
            self.resources.cache.retry_allocations();
        }
        let scheduled = self.scheduler.schedule(&mut self.resources);
        let has_spans = !scheduled.spans.is_empty();
        let is_busy = has_spans || scheduled.should_retry || self.runner.has_step_in_flight();

        let submitted = has_spans.then(|| self.runner.submit(scheduled, &mut self.resources));
        if let Err(error) = self.advance_pipeline(submitted) {
            self.fail_running(error);
        }
        is_busy
    }

    /// Completes the step that was in flight, and puts the one just submitted in its place. If that submission failed,
    /// the earlier step still gives its tokens first.
    fn advance_pipeline(&mut self, submitted: Option<lowbeam_plan::Result<SubmittedStep>>) -> lowbeam_plan::Result<()> {
        self.complete_step_in_flight()?;
        self.resources.skills.unload_dropped(self.resources.device.as_mut())?;
        let Some(step) = submitted.transpose()? else { return Ok(()) };
        self.runner.set_in_flight(step);
        if step.needs_host || self.resources.drafting.needs_latest_tokens(self.scheduler.running()) {
            self.complete_step_in_flight()
        } else {
            self.runner.note_tokens_in_flight(self.scheduler.running_mut());
            Ok(())
        }
    }

    /// Waits for the step in flight, if there is one. Then it hands out the tokens, drafts for the next step, and ends
    /// the requests that are done.
    fn complete_step_in_flight(&mut self) -> lowbeam_plan::Result<()> {
        if !self.runner.has_step_in_flight() {
            return Ok(());
        }
        self.runner.collect(&mut self.scheduler, &mut self.resources)?;
        // Drafting comes first, since an MTP head must also see the last rows of a sequence that ends.
        let spans = self.runner.collected_spans();
        let Resources { device, cache, drafting, .. } = &mut self.resources;
        let drafted = drafting.propose(spans, self.scheduler.running_mut(), cache, device.as_mut());
        for span in spans {
            if let Some(outcome) = span.outcome.take() {
                self.scheduler.finish(span.id, outcome, &mut self.resources);
            }
        }
        drafted
    }

    /// Handles a failure of the device, after which nothing in the KV cache can be trusted.
    fn fail_running(&mut self, error: lowbeam_plan::Error) {
        self.scheduler.fail_running(Error::Backend(error), &mut self.resources);
        self.runner.release_rollback_slots(&mut self.resources.cache);
        self.resources.cache.discard_contents();
    }
}
