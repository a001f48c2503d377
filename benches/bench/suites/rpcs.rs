//! Every operation, small and large, through every route.

use anyhow::Result;

use super::dialogues;
use crate::{
    lab::{Lab, Results, Route, Trial},
    load::Shape,
    options::Options,
    report::{self, number},
    sample::Figure::{Rate, ServerCpu},
    work::{
        Workload,
        catalog::{GET, INCR, MIXED, OPERATIONS},
    },
};

const ROUTES: [&str; 6] = [
    "Unary",
    "Batch",
    "Pipeline",
    "Transaction",
    "Rust client",
    "Generated client",
];

pub async fn run(options: &Options) -> Result<()> {
    let rounds = options.rounds.unwrap_or(1);
    let is_selected = |trial: &Trial| options.selects(&trial.to_string());
    let rows = workloads(options.keys).map(through_every_route);
    let rows: Vec<_> = rows.filter(|row| row.iter().any(is_selected)).collect();
    if !rows.is_empty() {
        let get = Trial::of(GET.small(options.keys));
        let mut trials = vec![get];
        trials.extend(rows.iter().flatten().copied().filter(is_selected));
        let mut lab = Lab::open(options, None).await?;
        let results = lab.measure(&trials, rounds).await?;
        lab.close().await?;

        let title = "Operations a second, and server CPU as a multiple of a unary Get's";
        let columns = [&["Work"], &ROUTES[..]].concat();
        let cells = |row: &[Trial; 6]| {
            let cells = row.iter().map(|trial| match is_selected(trial) {
                true => cell(&results, trial, &get),
                false => String::new(),
            });
            [row[0].workload.to_string()]
                .into_iter()
                .chain(cells)
                .collect()
        };
        report::table(title, &columns, rows.iter().map(cells));
        report::samples("The measurements behind each RPC", &results.0);
    }
    dialogues::run(options, rounds).await
}

fn workloads(keys: usize) -> impl Iterator<Item = Workload> {
    let sizes = OPERATIONS
        .iter()
        .flat_map(move |work| [Some(work.small(keys)), work.large(keys)]);
    let skewed = [&GET, &INCR, &MIXED].map(|work| work.small(keys).zipf());
    sizes.flatten().chain([MIXED.small(keys)]).chain(skewed)
}

fn through_every_route(workload: Workload) -> [Trial<'static>; 6] {
    // Large work goes in smaller helpings, so that a reply fits and a measurement ends on time.
    let (size, calls, messages) = match workload.is_small() {
        true => (100, Shape::DEFAULT, Shape::new(4, 4)),
        false => (10, Shape::new(4, 8), Shape::new(4, 1)),
    };
    let routes = [
        (Route::Unary, calls),
        (Route::Batch(size), messages),
        (Route::Pipeline(size), messages),
        (Route::Transaction(size), messages),
        (Route::RustClient, Shape::new(1, calls.lanes())),
        (Route::GeneratedClient, calls),
    ];
    routes.map(|(route, shape)| Trial::of(workload).by(route).shaped(shape).brief())
}

fn cell(results: &Results, trial: &Trial, get: &Trial) -> String {
    let sample = results.of(trial);
    let cpu = sample[ServerCpu] / results.of(get)[ServerCpu];
    format!("{} ({}×)", number(sample[Rate]), number(cpu))
}
