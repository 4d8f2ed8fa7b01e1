//! Chooses each stage's device, from what the user asks and what fits.
//!
//! Devices take consecutive layers in their order. GPUs are filled evenly if they hold everything. Otherwise the CPU gets
//! the embedding, then the experts of as few layers as will do, and then as few whole layers.

use crate::flow::Flow;
use crate::layers::{Layers, weight_bytes};
use crate::{Member, Split};
use lowbeam_plan::{Capacity, Error, Plan, Remedy, Result, ensure};

pub struct Wishes {
    /// The layers of each member. The last, which also gets the head, may be left out.
    pub layers: Option<Vec<usize>>,
    pub experts_on_host: bool,
    /// Whether to use no more GPUs than are needed.
    pub fewest: bool,
    /// The cache to leave room for.
    pub cache_tokens: usize,
    /// The bytes that something else will take of the first member.
    pub reserved: usize,
}

struct Arrangement<'a> {
    members: &'a [Member],
    /// By member and by unit: the bytes of all but the experts, and of those.
    bytes: Vec<Vec<[usize; 2]>>,
    /// What each member has for those, if that is known.
    rooms: Vec<Option<usize>>,
    host: Option<usize>,
}

/// Each unit's member, and the first unit whose experts are the host's.
type Choice = (Vec<usize>, usize);

pub fn arrange(plan: &Plan, capacity: Capacity, mut members: Vec<Member>, wishes: &Wishes) -> Result<Split> {
    let flow = Flow::new(plan)?;
    let layers = Layers::new(plan, &flow);
    let activations = flow.activation_bytes(plan, capacity);
    let room = |(index, member): (usize, &Member)| {
        let whole = member.backend.free_memory(member.cap)? / member.sharers(&members);
        Some(whole.saturating_sub(activations + if index == 0 { wishes.reserved } else { 0 }))
    };
    let bytes = |member: &Member| layers.bytes(plan, &flow, member.backend.as_ref(), wishes.cache_tokens);
    let arrangement = Arrangement {
        bytes: members.iter().map(bytes).collect(),
        rooms: members.iter().enumerate().map(room).collect(),
        host: members.iter().position(|member| member.is_host),
        members: &members,
    };
    let (host, units) = (arrangement.host, layers.count + 2);
    ensure!(
        !wishes.experts_on_host || layers.units.iter().any(|unit| unit.experts),
        "the model has no experts to leave on the CPU"
    );
    let spilled = if wishes.experts_on_host { 0 } else { units };
    // Alone, a device needs a tied embedding only once.
    let weights = plan.held_weights().map(|(_, matrix)| members[0].backend.weight_bytes(matrix)).sum::<usize>();
    let shared = weight_bytes(plan, &flow.stages, members[0].backend.as_ref()).saturating_sub(weights);
    let alone = arrangement.rooms[0].is_none_or(|room| arrangement.total(0) - shared <= room);
    let (of_units, spilled) = match &wishes.layers {
        Some(counts) => (by_counts(counts, members.len(), layers.count, host.unwrap_or(0))?, spilled),
        None if members.len() == 1 || (alone && wishes.fewest && !wishes.experts_on_host) => (vec![0; units], units),
        None => arrangement.choose(spilled, wishes.fewest).ok_or_else(|| arrangement.shortage())?,
    };
    let owner = |unit: &crate::layers::Unit| {
        host.filter(|_| unit.experts && unit.number >= spilled).unwrap_or(of_units[unit.number])
    };
    let mut owners: Vec<usize> = layers.units.iter().map(owner).collect();

    members[0].cap = members[0].cap.map(|cap| cap.saturating_sub(wishes.reserved));
    let used: Vec<usize> = (0..members.len()).filter(|index| owners.contains(index)).collect();
    owners.iter_mut().for_each(|owner| *owner = used.partition_point(|index| index < owner));
    Ok(Split {
        members: used.iter().map(|&index| members[index].clone()).collect(),
        shares: (0..used.len()).map(|index| layers.describe(|at| owners[at] == index)).collect(),
        owners: Some(owners),
    })
}

fn by_counts(counts: &[usize], members: usize, layers: usize, embedding: usize) -> Result<Vec<usize>> {
    let (given, sum) = (counts.len(), counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count)));
    ensure!(
        (members - 1..=members).contains(&given),
        [Remedy::ChangeLayerSplit],
        "{members} devices need a number of layers each, but {given} are given"
    );
    let fits = sum == layers || (sum < layers && given < members);
    ensure!(fits, [Remedy::ChangeLayerSplit], "the split adds up to {sum}, but the model has {layers} layers");
    let mut owners = vec![embedding];
    counts.iter().enumerate().for_each(|(member, &count)| owners.extend(vec![member; count]));
    owners.resize(layers + 2, members - 1);
    Ok(owners)
}

/// What `attempt` gives for the least number up to `most` that succeeds. All greater ones must succeed too.
fn least<T>(most: usize, attempt: impl Fn(usize) -> Option<T>) -> Option<T> {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = low + (high - low) / 2;
        (low, high) = if attempt(middle).is_some() { (low, middle) } else { (middle + 1, high) };
    }
    attempt(high)
}

impl Arrangement<'_> {
    fn total(&self, member: usize) -> usize {
        self.bytes[member].as_flattened().iter().sum()
    }

    fn room(&self, member: usize) -> usize {
        self.rooms[member].unwrap_or(self.total(member))
    }

    fn choose(&self, spilled: usize, fewest: bool) -> Option<Choice> {
        const STEPS: usize = 1024;
        let (count, units) = (self.members.len(), self.bytes[0].len());
        let is_host = |member: usize| self.members[member].is_host && self.members.iter().any(|other| !other.is_host);
        let evenly = |used: usize| {
            let room = |member, step| {
                if member < used && !is_host(member) { self.room(member).div_ceil(STEPS) * step } else { 0 }
            };
            least(STEPS, |step| self.fill(|member| room(member, step).min(self.room(member)), spilled, spilled < units))
        };
        let with_host = |bytes: usize, spilled| {
            self.fill(|member| self.room(member).min(if is_host(member) { bytes } else { usize::MAX }), spilled, true)
        };
        (if fewest { 1..=count } else { count..=count })
            .find_map(evenly)
            .or_else(|| self.host.and_then(|_| least(spilled, |layers| with_host(0, spilled - layers))))
            .or_else(|| self.host.and_then(|host| least(self.total(host), |bytes| with_host(bytes, 0))))
    }

    /// Fills the members in turn, and checks that the host also holds what is left to it.
    fn fill(&self, room: impl Fn(usize) -> usize, spilled: usize, embedding_on_host: bool) -> Option<Choice> {
        let (mut owners, mut taken, mut member) = (Vec::new(), vec![0; self.members.len()], 0);
        let mut left_to_host = 0;
        for unit in 0..self.bytes[0].len() {
            if let Some(host) = self.host.filter(|_| unit == 0 && embedding_on_host) {
                owners.push(host);
                left_to_host += self.bytes[host][0][0];
                continue;
            }
            let cost = |member: usize| {
                self.bytes[member][unit][0] + if unit < spilled { self.bytes[member][unit][1] } else { 0 }
            };
            member = (member..self.members.len()).find(|&member| taken[member] + cost(member) <= room(member))?;
            taken[member] += cost(member);
            left_to_host += self.host.filter(|_| unit >= spilled).map_or(0, |host| self.bytes[host][unit][1]);
            owners.push(member);
        }
        self.host.is_none_or(|host| taken[host] + left_to_host <= self.room(host)).then_some((owners, spilled))
    }

    fn shortage(&self) -> Error {
        let room =
            |(index, member): (usize, &Member)| format!("{} MB on {}", self.room(index) / 1_000_000, member.name);
        let rooms: Vec<_> = self.members.iter().enumerate().map(room).collect();
        let remedy = if self.host.is_some() { Remedy::RaiseMemoryCap } else { Remedy::AddCpu };
        Error::new(format!(
            "the model and its cache need about {} MB in whole layers, but there are {}",
            self.total(0).div_ceil(1_000_000),
            rooms.join(" and ")
        ))
        .with_remedies(&[remedy, Remedy::SmallerContext])
    }
}
