//! Takes a connection to a port of the sandbox through the pipeline.

use std::collections::BTreeMap;

use futures::{FutureExt, Stream, StreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_model::names::random_id;
use thimble_proto::{
    Replies, Result,
    v1::{ForwardRequest, ForwardResponse, issue_token_request::Operation},
};

use super::{Action, Call, DaemonStream, Permit, links::Daemon};
use crate::{brakes::Used, spec::port_of};

impl Call {
    /// `first` is the connection's first message, which names the port.
    pub(crate) async fn permit_port(self, first: ForwardRequest) -> Result<Permit<ForwardRequest>> {
        self.require(Operation::Forward)?;
        let port = port_of("port", first.port)?;
        let action = Action {
            judge: &|policies, _| Ok(policies.judge_port(port)),
            fingerprint: &|| port.to_string(),
            record: Record { port, call: random_id(), ..Record::new(Kind::Port, "") },
            env: &BTreeMap::new(),
            stdin: &Vec::new,
            cost: Used::default(),
            tool: None,
        };
        let (receipt, _) = self.decide(action).await?;
        Ok(Permit::new(receipt, first))
    }
}

impl Permit<ForwardRequest> {
    /// The daemon takes only the data of the messages after the first.
    pub(crate) async fn connect(
        self,
        rest: impl Stream<Item = ForwardRequest> + Send + 'static,
    ) -> Result<Replies<ForwardResponse>> {
        let outbound = stream::iter([self.request]).chain(rest).boxed();
        // Boxed, or the compiler cannot prove that the call is `Send`.
        let send = |daemon: Daemon| async move { daemon.processes().forward(outbound).boxed().await };
        let replies = self.receipt.forward_once(send).await?;
        Ok(self.receipt.relay(DaemonStream(replies)))
    }
}
