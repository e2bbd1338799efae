//! Packing a batch's inputs into parcels and its answers into bundles, since the broker's cost is mostly by the message.

use std::collections::{BTreeMap, HashSet};

use axum::body::Bytes;

use super::{
    format::{BlobId, Command, Holds, Lane, Slice, Submission, Task, encode},
    scribe::Order,
};

/// One result is read with its whole bundle.
const BUNDLE_BYTES: usize = 256 << 10;
/// A request is cut into about this many parcels at most, and so is one batch's part of a lane.
pub const MOST_PARCELS: u64 = 512;

/// A submission whose pieces have no parcels yet.
pub struct Draft {
    pub submission: Submission,
    pub lane: Lane,
    /// One for each piece.
    pub tasks: Vec<Task>,
    /// What a parcel of its lane should hold.
    pub parcel_cost: u64,
}

enum Content<'a> {
    Parcel { lane: &'a Lane, tasks: Vec<&'a Task>, cost: u64, bytes: usize },
    Bundle { answers: Vec<&'a Bytes>, bytes: usize },
}

/// Until they are stored, blobs go by their places in `contents`.
pub struct Packer<'a> {
    most_bytes: usize,
    contents: Vec<Content<'a>>,
    open_parcels: BTreeMap<&'a Lane, usize>,
    open_bundle: Option<usize>,
    lane_costs: BTreeMap<&'a Lane, u64>,
    /// A task is known by its ID and its parcel, so two submissions of one ID must not share one.
    packed: HashSet<(usize, &'a str)>,
}

impl<'a> Packer<'a> {
    pub fn new(most_message_bytes: usize) -> Self {
        let (contents, open_parcels, open_bundle, lane_costs, packed) = Default::default();
        Self {
            most_bytes: most_message_bytes.min(BUNDLE_BYTES),
            contents,
            open_parcels,
            open_bundle,
            lane_costs,
            packed,
        }
    }

    /// It gives a command for each order, and the blobs, with the lanes of those that are parcels.
    pub fn pack(mut self, orders: &[&'a Order]) -> (Vec<Command>, Vec<(Bytes, Option<Lane>)>) {
        for order in orders {
            for draft in if let Order::Submit(drafts) = order { &drafts[..] } else { &[] } {
                *self.lane_costs.entry(&draft.lane).or_default() += draft.submission.pieces[0].cost;
            }
        }
        let command = |order: &&'a Order| match order {
            Order::Plain(command) => command.clone(),
            Order::Submit(drafts) => Command::Submit(drafts.iter().map(|draft| self.submission(draft)).collect()),
            Order::Finish { id, maker, stage, answer } => {
                let answer = answer.as_ref().map(|answer| self.add_answer(answer));
                Command::Finish { id: id.clone(), maker: maker.clone(), stage: *stage, answer }
            }
        };
        let commands = orders.iter().map(command).collect();
        let blob = |content| match content {
            Content::Parcel { lane, tasks, .. } => (encode(&tasks).into(), Some(lane.clone())),
            Content::Bundle { answers, .. } if answers.len() == 1 => (answers[0].clone(), None),
            Content::Bundle { answers, .. } => {
                (Vec::from_iter(answers.iter().map(|answer| &answer[..])).concat().into(), None)
            }
        };
        (commands, self.contents.into_iter().map(blob).collect())
    }

    fn submission(&mut self, draft: &'a Draft) -> Submission {
        let mut submission = draft.submission.clone();
        for (piece, task) in submission.pieces.iter_mut().zip(&draft.tasks) {
            piece.parcel = self.add_task(draft, task, piece.cost) as BlobId;
        }
        submission
    }

    fn add_task(&mut self, Draft { lane, parcel_cost, .. }: &'a Draft, task: &'a Task, own_cost: u64) -> usize {
        // The last term is more than postcard adds.
        let own_bytes = task.id.len() + task.body.len() + 16;
        let most_cost = (self.lane_costs[lane] / MOST_PARCELS).max(*parcel_cost);
        if let Some(&place) = self.open_parcels.get(lane).filter(|_| matches!(lane.holds, Holds::Requests { .. }))
            && let Content::Parcel { tasks, cost, bytes, .. } = &mut self.contents[place]
            && *cost + own_cost <= most_cost
            && *bytes + own_bytes <= self.most_bytes
            && self.packed.insert((place, &task.id))
        {
            tasks.push(task);
            (*cost, *bytes) = (*cost + own_cost, *bytes + own_bytes);
            return place;
        }
        let place = self.contents.len();
        self.contents.push(Content::Parcel { lane, tasks: vec![task], cost: own_cost, bytes: own_bytes });
        self.open_parcels.insert(lane, place);
        self.packed.insert((place, &task.id));
        place
    }

    fn add_answer(&mut self, answer: &'a Bytes) -> Slice {
        let slice = |place: usize, start: usize| Slice {
            blob: place as BlobId,
            start: start as u32,
            bytes: answer.len() as u32,
        };
        if let Some(place) = self.open_bundle
            && let Content::Bundle { answers, bytes } = &mut self.contents[place]
            && *bytes + answer.len() <= self.most_bytes
        {
            answers.push(answer);
            *bytes += answer.len();
            return slice(place, *bytes - answer.len());
        }
        self.open_bundle = Some(self.contents.len());
        self.contents.push(Content::Bundle { answers: vec![answer], bytes: answer.len() });
        slice(self.contents.len() - 1, 0)
    }
}

impl Command {
    /// Changes the blobs that the packer has given it.
    pub fn renumber(&mut self, number: impl Fn(BlobId) -> BlobId) {
        match self {
            Self::Submit(submissions) => {
                let pieces = submissions.iter_mut().flat_map(|submission| &mut submission.pieces);
                pieces.for_each(|piece| piece.parcel = number(piece.parcel));
            }
            Self::Finish { answer: Some(slice), .. } => slice.blob = number(slice.blob),
            _ => {}
        }
    }
}
