//! Turns a scenario, an `async fn(Deployment)`, into one test for each topology.

use futures_util::future::LocalBoxFuture;

use super::{Deployment, Route, Topology};

type Scenario = fn(Deployment) -> LocalBoxFuture<'static, ()>;

/// Runs each named scenario on standalone, Sentinel and cluster.
macro_rules! on_every_topology {
    (@routes $routes:expr; $($scenario:ident),+) => {$(
        mod $scenario {
            use $crate::support::{Route, Topology};

            fn run(topology: Topology) {
                $crate::support::play(topology, &$routes, |deployment| {
                    Box::pin(super::$scenario(deployment))
                });
            }

            #[test]
            fn standalone() {
                run(Topology::Standalone);
            }

            #[test]
            fn sentinel() {
                run(Topology::Sentinel);
            }

            #[test]
            fn cluster() {
                run(Topology::Cluster);
            }
        }
    )+};
    ($($scenario:ident),+ $(,)?) => {
        $crate::support::on_every_topology!(@routes [Route::Unary]; $($scenario),+);
    };
}

/// As [`on_every_topology`], once for each route that `deployment.client()` can take.
macro_rules! through_every_route {
    ($($scenario:ident),+ $(,)?) => {
        $crate::support::on_every_topology!(@routes Route::ALL; $($scenario),+);
    };
}

pub(crate) use {on_every_topology, through_every_route};

/// Plays `scenario` once for each route, each time in an empty namespace.
#[tokio::main(flavor = "current_thread")]
pub async fn play(topology: Topology, routes: &[Route], scenario: Scenario) {
    let mut deployment = Deployment::shared(topology).await;
    for &route in routes {
        println!("route: {route:?}");
        deployment.route = route;
        scenario(deployment.clone()).await;
        deployment = deployment.neighbour();
    }
}
