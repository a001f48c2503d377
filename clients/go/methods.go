package tallybox

import (
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// harmless lists the RPCs that need no request id to be safe to run twice.
var harmless = []protoreflect.Name{
	"Get", "MGet", "TTL", "Inspect", "Scan", "GetInt", "InspectRateLimit", "ZRank", "ZCard", "ZRange",
	"ZRangeByScore", "HGet", "HGetAll", "GetOrLease", "RenewLease", "Acquire", "Status", "Top",
}

// A method is what the descriptors say of an RPC. A field that it lacks is nil.
type method struct {
	path          string
	harmless      bool
	operationCase protoreflect.FieldDescriptor
	requestID     protoreflect.FieldDescriptor
	requestIDTTL  protoreflect.FieldDescriptor
	wait          protoreflect.FieldDescriptor
}

// methods finds an RPC by its request, which no other RPC takes.
var methods = sync.OnceValue(func() map[protoreflect.MessageDescriptor]*method {
	all := map[protoreflect.MessageDescriptor]*method{}
	services := pb.File_tallybox_v1_service_proto.Services()
	for i := range services.Len() {
		service := services.Get(i)
		for j := range service.Methods().Len() {
			rpc := service.Methods().Get(j)
			fields := rpc.Input().Fields()
			all[rpc.Input()] = &method{
				path:         "/" + string(service.FullName()) + "/" + string(rpc.Name()),
				harmless:     slices.Contains(harmless, rpc.Name()),
				requestID:    fields.ByName("request_id"),
				requestIDTTL: fields.ByName("request_id_ttl"),
				wait:         fields.ByName("wait"),
			}
		}
	}
	cases := new(pb.Operation).ProtoReflect().Descriptor().Fields()
	for i := range cases.Len() {
		all[cases.Get(i).Message()].operationCase = cases.Get(i)
	}
	return all
})

func methodOf(request proto.Message) *method {
	return methods()[request.ProtoReflect().Descriptor()]
}

// fitsBatch tells whether a request means the same as an operation, which never waits.
func (m *method) fitsBatch(request proto.Message) bool {
	if m.wait == nil {
		return m.operationCase != nil
	}
	wait := request.ProtoReflect().Get(m.wait).Message()
	return wait.IsValid() && proto.Size(wait.Interface()) == 0
}

func (m *method) lacksID(request proto.Message) bool {
	return m.requestID != nil && !request.ProtoReflect().Has(m.requestID)
}
